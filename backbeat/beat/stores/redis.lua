-- Beat's store. KEYS[1] is the app's prefix, ARGV[1] the operation, and the rest its arguments.
--   rows:KIND    hash, from a key to a revision of 16 characters followed by the data
--   due:KIND     sorted set of keys, by when each is due
--   history      sorted set of runs, by their place in time; history:JOB is the same for one job
local prefix = KEYS[1]
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local operations = {}

local function add_rows(rows, kind, keys)
  for _, key in ipairs(keys) do
    local value = redis.call('HGET', prefix .. 'rows:' .. kind, key)
    if value then
      rows[#rows + 1] = {kind, key, string.sub(value, 1, 16), string.sub(value, 17)}
    end
  end
  return rows
end

local function is_as_expected(change)
  for _, write in ipairs(change) do
    local kind, key, expected = write[2], write[3], write[4]
    if expected ~= cjson.null then
      local value = redis.call('HGET', prefix .. 'rows:' .. kind, key) or ''
      if string.sub(value, 1, 16) ~= expected then return false end
    end
  end
  return true
end

local function make(write, revision)
  local action, kind, key, expected, wake, job, at, data = unpack(write)
  if action == 'check' then return end
  if action == 'put' then
    redis.call('HSET', prefix .. 'rows:' .. kind, key, revision .. data)
  else
    redis.call('HDEL', prefix .. 'rows:' .. kind, key)
  end
  if action == 'put' and wake ~= cjson.null then
    redis.call('ZADD', prefix .. 'due:' .. kind, string.format('%d', wake), key)
  else
    redis.call('ZREM', prefix .. 'due:' .. kind, key)
  end
  if job == cjson.null then return end
  if action == 'delete' then
    redis.call('ZREM', prefix .. 'history', key)
    redis.call('ZREM', prefix .. 'history:' .. job, key)
  elseif expected == cjson.null or expected == '' then
    at = string.format('%d', at)
    redis.call('ZADD', prefix .. 'history', at, key)
    redis.call('ZADD', prefix .. 'history:' .. job, at, key)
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
    local index = prefix .. 'due:' .. kind
    add_rows(rows, kind, redis.call('ZRANGEBYSCORE', index, '-inf', instant, 'LIMIT', 0, limit))
    local first = tonumber(redis.call('ZRANGEBYSCORE', index, '(' .. instant, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2])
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
  return add_rows({}, 'run', redis.call(command, prefix .. index, first, last))
end

return operations[ARGV[1]](unpack(ARGV, 2))
