#!/usr/bin/env bash
# Copies into the folder $1 the daemon, the programs that it runs, and the libraries that those load.
set -euo pipefail
shopt -s nullglob
root=$1

programs=(/usr/bin/{busybox,gpg,gpg-agent,gpgconf,python3,python3.[0-9]*,ssh,ssh-keygen,tini})
programs+=(/usr/lib/*/libnss_unknown.so*)  # glibc loads this by its name in nsswitch.conf, so ldd does not list it.
data=(
  /opt/reconciler /usr/local/bin /var/lib/reconciler /usr/lib/python3.[0-9]* /etc/python3.[0-9]*
  /etc/{group,passwd,nsswitch.conf,debian_version,os-release,ssh} /usr/lib/{os-release,locale/C.utf8}
  /etc/ssl /usr/lib/ssl /usr/{,local/}share/ca-certificates /usr/share/{zoneinfo,common-licenses}
)
# ldd fails for a program that is linked statically.
libraries=$(
  { find "${programs[@]}" /usr/local/bin -type f; find "${data[@]}" -name '*.so'; } |
    { xargs ldd 2>/dev/null || true; } | grep -oP '\s\K/(usr/)?lib\S+(?= \()' | sort -u
)

# /bin, /lib and their like are links into /usr.
for link in /bin /lib /lib64; do
  if [ -L $link ]; then mkdir -p "$root/usr$link" && cp -a $link "$root/"; fi
done
mkdir -m 1777 "$root/tmp"
tar --create "${programs[@]}" "${data[@]}" | tar --extract --directory "$root"
for library in $libraries; do install -D "$library" "$root$library"; done
for applet in $(busybox --list); do
  [ -e "$root/usr/bin/$applet" ] || ln -s busybox "$root/usr/bin/$applet"
done

# Vulnerability scanners find the Debian packages by dpkg's status file. Each package also keeps its licence.
# dpkg knows a file by only one of its paths, with or without /usr, and fails for the other.
files=$(realpath "${programs[@]}" $libraries /usr/lib/python3.[0-9]*/{os,json/tool}.py | sed 'p; s|^/usr||')
owners=$({ dpkg-query --search $files 2>/dev/null || true; } | grep -v '^diversion' | cut -d: -f1 | sort -u)
mkdir -p "$root/var/lib/dpkg"
dpkg-query --status $owners base-files ca-certificates tzdata > "$root/var/lib/dpkg/status"
for package in $owners base-files ca-certificates tzdata; do
  install -D -m 644 "/usr/share/doc/$package/copyright" "$root/usr/share/doc/$package/copyright"
done
