-- Counts one member of a chord, in the keys that Celery's workers count in.
-- Returns 0 or 1, as in `Count`; or, to the one caller that must send the body, every entry in order.
local claim, counted, entries, size, adjustment = unpack(KEYS)
local member, position, entry, life, claim_seconds, token = unpack(ARGV)

if redis.call("GET", claim) == "done" then
    return 0
end
if redis.call("SADD", counted, member) == 1 then
    redis.call("ZADD", entries, position, entry)
end
if life ~= "0" then
    for _, key in ipairs({ counted, entries, size, adjustment }) do
        redis.call("EXPIRE", key, life)
    end
end

local wanted = redis.call("GET", size)
if not wanted or redis.call("ZCARD", entries) < wanted + (redis.call("GET", adjustment) or 0) then
    return 0
end
if not redis.call("SET", claim, token, "NX", "EX", claim_seconds) then
    return 1
end
return redis.call("ZRANGE", entries, 0, -1)
