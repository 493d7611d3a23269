-- Applies a holder's fates, releases due delays, and leases up to `want` messages from the lists KEYS.
-- Returns the milliseconds until the next delay is due (or -1), then for each list that had any:
-- its place in KEYS, and its envelopes.
local holder, lease, want, number, done = ARGV[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local held, delayed = prefix .. 'held:' .. holder, prefix .. 'delayed'

-- A server that is out of memory refuses a script only at its first write, and never a deletion.
-- So this comes first, even with nothing to delete: workers must be able to drain a full server.
redis.call('HDEL', held, '')
for first = 7, 6 + done, 1000 do
  redis.call('HDEL', held, unpack(ARGV, first, math.min(first + 999, 6 + done)))
end

for i = 7 + done, #ARGV, 3 do
  local tag, fate, detail = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local envelope = redis.call('HGET', held, tag)
  if envelope then
    local _, list = split(tag, ':')
    if fate == 'requeue' then envelope = with_more_deaths(envelope, 0) end
    if fate == 'delay' or fate == 'requeue' then
      redis.call('ZADD', delayed, now + detail, list .. '\0' .. envelope)
    elseif fate == 'park' then
      local id, facts = split(detail, '\0')
      redis.call('RPUSH', prefix .. 'dead:' .. id, facts .. '\0' .. list .. '\0' .. without_deaths(envelope))
      redis.call('ZADD', prefix .. 'dead', 'NX', now, id)
    else
      redis.call('RPUSH', list, fate == 'blame' and with_more_deaths(envelope, 1) or envelope)
    end
    redis.call('HDEL', held, tag)
  end
end

local earliest = redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')[2]
if earliest and tonumber(earliest) <= now then
  local due = redis.call('ZRANGEBYSCORE', delayed, '-inf', now, 'LIMIT', 0, 1000)
  for _, member in ipairs(due) do
    redis.call('LPUSH', split(member, '\0'))
  end
  redis.call('ZREMRANGEBYRANK', delayed, 0, #due - 1)
  earliest = redis.call('ZRANGE', delayed, 0, 0, 'WITHSCORES')[2]
end

local reply = {earliest and math.max(earliest - now, 0) or -1}
for place, list in ipairs(KEYS) do
  if want == 0 then break end
  local envelopes = redis.call('RPOP', list, want)
  if envelopes then
    local fields = {}
    for i, envelope in ipairs(envelopes) do
      fields[2 * i - 1], fields[2 * i] = string.format('%d:', number + i) .. list, envelope
    end
    redis.call('HSET', held, unpack(fields))
    redis.call('ZADD', prefix .. 'holders', now + lease, holder)
    number, want = number + #envelopes, want - #envelopes
    reply[#reply + 1] = place
    reply[#reply + 1] = envelopes
  end
end
return reply
