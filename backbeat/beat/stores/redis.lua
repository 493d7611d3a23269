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

local function is_as_expected(change)
  for _, write in ipairs(change) do
    local kind, key, expected = write[2], write[3], write[4]
    if expected ~= null and string.sub(call('HGET', rows_of[kind], key) or '', 1, 16) ~= expected then
      return false
    end
  end
  return true
end

local function make(write, revision)
  local action, kind, key, expected, wake, job, at, data = unpack(write)
  if action == 'put' then
    call('HSET', rows_of[kind], key, revision .. data)
    if wake == null then
      call('ZREM', due_of[kind], key)
    else
      call('ZADD', due_of[kind], string.format('%d', wake), key)
    end
    if job ~= null and (expected == null or expected == '') then
      at = string.format('%d', at)
      call('ZADD', history, at, key)
      call('ZADD', history .. ':' .. job, at, key)
    end
  elseif action == 'delete' then
    call('HDEL', rows_of[kind], key)
    call('ZREM', due_of[kind], key)
    if job ~= null then
      call('ZREM', history, key)
      call('ZREM', history .. ':' .. job, key)
    end
  end
end

function operations.apply(changes, revision, not_before)
  local made = {}
  for number, change in ipairs(cjson.decode(changes)) do
    made[number] = now >= tonumber(not_before) and is_as_expected(change) and 1 or 0
    if made[number] == 1 then
      for _, write in ipairs(change) do make(write, revision) end
    end
  end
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
