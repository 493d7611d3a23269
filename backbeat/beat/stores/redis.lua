-- Beat's store. KEYS[1] is the app's prefix, ARGV[1] the operation, and the rest its arguments.
--   rows:KIND    hash, from a key to a revision of 16 characters followed by the data
--   due:KIND     sorted set of keys, by when each is due
--   history      sorted set of runs, by their place in time; history:JOB is the same for one job
local prefix = KEYS[1]
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local operations = {}

local function named(stem)
  return setmetatable({}, {__index = function(names, kind)
    names[kind] = prefix .. stem .. kind
    return names[kind]
  end})
end
local rows_of, due_of, history = named('rows:'), named('due:'), prefix .. 'history'
local call, null = redis.call, cjson.null

local function add_rows(rows, kind, keys)
  for _, key in ipairs(keys) do
    local value = call('HGET', rows_of[kind], key)
    if value then rows[#rows + 1] = {kind, key, value} end
  end
  return rows
end

-- Writes are gathered, so that one command serves many rows. No row is among them twice, so their order is free.
local gathered, waiting, number_waiting = {}, {}, 0

local function gather(command, key, first, second)
  gathered[command] = gathered[command] or {}
  local words = gathered[command][key] or {}
  gathered[command][key] = words
  words[#words + 1] = first
  words[#words + 1] = second
end

local function flush()
  for command, by_key in pairs(gathered) do
    for key, words in pairs(by_key) do call(command, key, unpack(words)) end
  end
  gathered, waiting, number_waiting = {}, {}, 0
end

local function is_as_expected(change)
  for _, write in ipairs(change) do
    local kind, key, expected = write[2], write[3], write[4]
    if expected ~= null then
      if waiting[key] then flush() end
      if string.sub(call('HGET', rows_of[kind], key) or '', 1, 16) ~= expected then return false end
    end
  end
  return true
end

local function make(write, revision)
  local action, kind, key, expected, wake, job, at, data = unpack(write)
  if action == 'check' then return end
  if waiting[key] or number_waiting == 1000 then flush() end
  waiting[key], number_waiting = true, number_waiting + 1
  if action == 'put' then
    gather('HSET', rows_of[kind], key, revision .. data)
  else
    gather('HDEL', rows_of[kind], key)
  end
  if action == 'put' and wake ~= null then
    gather('ZADD', due_of[kind], string.format('%d', wake), key)
  else
    gather('ZREM', due_of[kind], key)
  end
  if job == null then return end
  if action == 'delete' then
    gather('ZREM', history, key)
    gather('ZREM', history .. ':' .. job, key)
  elseif expected == null or expected == '' then
    at = string.format('%d', at)
    gather('ZADD', history, at, key)
    gather('ZADD', history .. ':' .. job, at, key)
  end
end

function operations.apply(changes, revision, not_before)
  local made, in_time = {}, now >= tonumber(not_before)
  for number, change in ipairs(cjson.decode(changes)) do
    made[number] = in_time and is_as_expected(change) and 1 or 0
    if made[number] == 1 then
      for _, write in ipairs(change) do make(write, revision) end
    end
  end
  flush()
  return made
end

function operations.due(limit)
  local rows, following, instant = {}, false, string.format('%d', now)
  for _, kind in ipairs({'job', 'run'}) do
    local index = due_of[kind]
    add_rows(rows, kind, call('ZRANGEBYSCORE', index, '-inf', instant, 'LIMIT', 0, limit))
    local first = tonumber(call('ZRANGEBYSCORE', index, '(' .. instant, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2])
    if first and (not following or first < following) then following = first end
  end
  return {now, rows, following}
end

function operations.get(keys)
  local rows = {}
  for _, pair in ipairs(cjson.decode(keys)) do add_rows(rows, pair[1], {pair[2]}) end
  return {now, rows}
end

function operations.history(index, command, first, last)
  return add_rows({}, 'run', call(command, prefix .. index, first, last))
end

return operations[ARGV[1]](unpack(ARGV, 2))
