-- Extends a holder's lease, marks its queues (ARGV[5] on) as served, and gives back what expired leases held.
-- Returns how many messages the holder has, or -1 if the database has been wiped.
local holder, lease, reap = ARGV[2], ARGV[3], ARGV[4] == '1'
local holders = prefix .. 'holders'

redis.call('HDEL', prefix .. 'held:' .. holder, '') -- As in exchange.lua: lets a full server run the rest.
if redis.call('SETNX', prefix .. 'format:broker', 1) == 1 then return -1 end
redis.call('ZADD', holders, now + lease, holder)
for i = 5, #ARGV do
  redis.call('SET', prefix .. 'served:' .. ARGV[i], '', 'PX', lease)
end

for _, dead in ipairs(reap and redis.call('ZRANGEBYSCORE', holders, '-inf', now, 'LIMIT', 0, 10) or {}) do
  local held = prefix .. 'held:' .. dead
  local tags = redis.call('HKEYS', held)
  table.sort(tags, function(a, b) return tonumber((split(a, ':'))) > tonumber((split(b, ':'))) end)
  for _, tag in ipairs(tags) do
    local _, list = split(tag, ':')
    redis.call('RPUSH', list, with_more_deaths(redis.call('HGET', held, tag), 1))
  end
  redis.call('DEL', held)
  redis.call('ZREM', holders, dead)
end
return redis.call('HLEN', prefix .. 'held:' .. holder)
