#!/usr/bin/env bash
# Usage: image/build.sh CONTEXT TAG ARCHIVE
# Builds the Dockerfile of a folder with no engine and no registry, and writes the image as `docker save` would.
# It needs root, buildah and debootstrap. The base is made once, and kept beside the archive.
set -euo pipefail
context=$1
tag=$2
archive=$(realpath "$3")
base=$(dirname "$archive")/debian.tar

scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod 755 "$scratch"
# This driver, and chroot isolation, work even inside another container.
buildah() { command buildah --root "$scratch/images" --runroot "$scratch/run" --storage-driver vfs "$@"; }

if [ ! -e "$base" ]; then
  debootstrap --variant=minbase bookworm "$scratch/debian"
  rm -f "$scratch"/debian/var/cache/apt/archives/*.deb
  # The base trusts the certificate authorities that were added to this machine, as a package proxy may need.
  cp -rL /usr/local/share/ca-certificates "$scratch/debian/usr/local/share/"
  tar --create --numeric-owner --file "$base.part" --directory "$scratch/debian" .
  mv "$base.part" "$base"
fi
container=$(buildah from scratch)
buildah add "$container" "$base" /
buildah config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit --rm "$container" localhost/debian

buildah bud --isolation chroot --build-arg BASE=localhost/debian --tag "$tag" "$context"
buildah push "$tag" "docker-archive:$scratch/image.tar:$tag"
install -m 644 "$scratch/image.tar" "$archive.part"
mv "$archive.part" "$archive"
