-- Begins every script of the Redis broker. ARGV[1] is the prefix of Backbeat's own keys:
--   holders        sorted set: holder -> when its lease ends, in milliseconds
--   held:HOLDER    hash: "NUMBER:LIST" -> envelope, where LIST is the key that it was taken from
--   delayed        sorted set: "LIST\0ENVELOPE" -> when it is due
--   served:QUEUE   exists while a Backbeat worker takes from that queue
--   dead           sorted set: id -> when it was parked
--   dead:ID        list of "FACTS\0LIST\0ENVELOPE"
local prefix = ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function split(text, separator)
  local at = string.find(text, separator, 1, true)
  return string.sub(text, 1, at - 1), string.sub(text, at + 1)
end

-- Deaths are written at the front of the envelope, where no JSON need be parsed and kombu ignores them.
local function without_deaths(envelope)
  local deaths, rest = string.match(envelope, '^{"backbeat_deaths": ?(%d+), ?()')
  if not deaths then return envelope, 0 end
  return '{' .. string.sub(envelope, rest), tonumber(deaths)
end

local function with_more_deaths(envelope, more)
  if string.sub(envelope, 1, 2) ~= '{"' then return envelope end
  local plain, deaths = without_deaths(envelope)
  return '{"backbeat_deaths":' .. (deaths + more) .. ',' .. string.sub(plain, 2)
end
