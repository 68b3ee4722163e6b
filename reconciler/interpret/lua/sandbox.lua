-- What a script can reach, with gopher-lua's behaviour where it differs from Lua 5.1.
-- Takes the Python side of the `kube` module, and returns the function that runs a script.
local call_kube, kube_names = ...

local format, gsub, sort, tostring_51 = string.format, string.gsub, table.sort, tostring

-- Table -> its keys in the order they were first set. Only tables that a script constructs are here.
local insertions

local recording = {
  __newindex = function(target, key, value)
    rawset(target, key, value)
    if type(key) ~= "number" then
      local keys = insertions[target]
      keys[#keys + 1] = key
    end
  end,
}

local function ordered(target, keys)
  insertions[target] = keys
  return setmetatable(target, recording)
end

local function append_unseen(keys, seen, target, candidates)
  for _, key in ipairs(candidates) do
    if not seen[key] and rawget(target, key) ~= nil then
      seen[key], keys[#keys + 1] = true, key
    end
  end
end

-- List entries, then keys as they were inserted. The rest, which Go visits at random, come sorted.
local function ordered_pairs(target)
  if type(target) ~= "table" then
    error("bad argument #1 to 'pairs' (table expected, got " .. type(target) .. ")", 2)
  end
  local keys, names, others, seen = {}, {}, {}, {}
  for key in next, target do
    local kind = type(key)
    local group = kind == "number" and keys or kind == "string" and names or others
    group[#group + 1] = key
  end
  sort(keys)
  sort(names)
  append_unseen(keys, seen, target, insertions[target] or {})
  append_unseen(keys, seen, target, names)
  append_unseen(keys, seen, target, others)
  local at = 0
  return function()
    repeat at = at + 1 until keys[at] == nil or rawget(target, keys[at]) ~= nil
    if keys[at] ~= nil then return keys[at], rawget(target, keys[at]) end
  end
end

-- Numbers print with every digit that they need.
local function text(value)
  if type(value) ~= "number" then return tostring_51(value) end
  if value % 1 == 0 and math.abs(value) < 2 ^ 63 then return format("%.0f", value) end
  for digits = 15, 16 do
    local short = format("%." .. digits .. "g", value)
    if tonumber(short) == value then return short end
  end
  return format("%.17g", value)
end

-- Without a point, text must be an integer, so a hash such as "75e4" is not a number.
local function number(value, radix)
  if type(value) == "string" and not radix and not value:find("[.xX]") and value:find("%a") then return nil end
  return tonumber(value, radix)
end

-- Go's verbs: `%v` exists, it and `%s` take any value, and a missing number is no error.
function string.format(pattern, ...)
  local values, count, at = { ... }, select("#", ...), 0
  pattern = gsub(pattern, "(%%[-+ #%d.]*)(.)", function(flags, verb)
    if verb == "%" then return nil end
    at = at + 1
    if verb ~= "s" and verb ~= "v" and values[at] ~= nil then return nil end
    values[at] = text(values[at])
    return flags .. "s"
  end)
  return format(pattern, unpack(values, 1, math.max(count, at)))
end

-- Go sorts short lists by insertion, which keeps ties in order and accepts `<=` as the comparison.
function table.sort(list, before)
  if not before or #list > 12 then return sort(list, before) end
  for last = 2, #list do
    for at = last, 2, -1 do
      if not before(list[at], list[at - 1]) then break end
      list[at], list[at - 1] = list[at - 1], list[at]
    end
  end
end

-- Methods of a string come from the real table, whatever the script's environment holds.
string.dump = nil
math.huge = 1.7976931348623157e308

-- Wrapped, so that no Python object or exception is ever a value in a script.
local kube = {}
for _, name in ipairs(kube_names) do
  kube[name] = function(...)
    local called, succeeded, result = pcall(call_kube, name, ...)
    if called and succeeded then return result end
    error("kube." .. name .. ": " .. (called and result or "the call failed"), 2)
  end
end

-- A date that a script failed to parse has no fields. That is no error, but a time long past.
local function time(date)
  if not date then return os.time() end
  return os.time({
    year = date.year or -1, month = date.month or -1, day = date.day or -1,
    hour = date.hour, min = date.min, sec = date.sec,
  })
end

local clock = { clock = os.clock, date = os.date, difftime = os.difftime, time = time }
local libraries = { kube = kube, math = math, os = clock, string = string, table = table }

local base = {
  _VERSION = _VERSION, assert = assert, error = error, ipairs = ipairs, next = next, pairs = ordered_pairs,
  pcall = pcall, print = function() end, rawequal = rawequal, rawget = rawget, rawset = rawset,
  select = select, setmetatable = setmetatable, tonumber = number, tostring = text, type = type,
  unpack = unpack, xpcall = xpcall,
  getmetatable = function(value)
    local found = type(value) == "table" and getmetatable(value)
    return found ~= recording and found or nil
  end,
}

local function copy(source)
  local target = {}
  for key, value in next, source do target[key] = value end
  return target
end

-- Each call has its own globals and its own copy of each library, so it cannot affect the next.
local function new_environment()
  local environment, loaded = copy(base), {}
  local function library(name)
    loaded[name] = loaded[name] or libraries[name] and copy(libraries[name])
    return loaded[name]
  end
  environment._G = environment
  function environment.require(name)
    return library(name) or error("module " .. text(name) .. " not found", 2)
  end
  return setmetatable(environment, {
    __index = function(_, name) return name ~= "kube" and library(name) or nil end,
  })
end

local chunks = {}

local function last(...)
  return (select(math.max(select("#", ...), 1), ...))
end

local function run(source, name, arguments, count)
  chunks[source] = chunks[source] or assert(loadstring(source, "=script"))
  local environment = new_environment()
  local chunk = setfenv(chunks[source], environment)
  if not name then
    environment.obj = arguments[1]
    return last(chunk(ordered))
  end
  chunk(ordered)
  if type(environment[name]) ~= "function" then error("the script has no function " .. name, 0) end
  return environment[name](unpack(arguments, 1, count))
end

return function(...)
  insertions = {}
  local succeeded, first, second = pcall(run, ...)
  if not succeeded then
    first = type(first) == "string" and first or "the script raised a " .. type(first)
    insertions = nil
    collectgarbage() -- Lua 5.1 does not collect when memory runs out.
  end
  return succeeded, first, second
end
