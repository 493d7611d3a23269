-- Takes messages as (queue, list, milliseconds to wait, envelope). Only a Backbeat worker releases delays,
-- so a message for a queue that none serves goes to its list: whichever worker takes it honours its eta.
for i = 2, #ARGV, 4 do
  local queue, list, wait, envelope = ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3]
  if redis.call('EXISTS', prefix .. 'served:' .. queue) == 1 then
    redis.call('ZADD', prefix .. 'delayed', now + wait, list .. '\0' .. envelope)
  else
    redis.call('LPUSH', list, envelope)
  end
end
