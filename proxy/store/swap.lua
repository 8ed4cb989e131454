-- Writes a set of records if none that was read has changed, and returns all that others have changed.
-- It knows nothing of what the records mean.
local records, versions, graves, mark, turn = unpack(KEYS)
local replica, since, last_swap, serial, insist, reads = string.match(ARGV[1], '(%S+) (%d+) (%d+) (%d+) (%d) (%d+)')
local first_write = 2 + reads
local writes = #ARGV >= first_write
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local head = tonumber(redis.call('ZRANGE', versions, -1, -1, 'WITHSCORES')[2] or 0)
local seen, holder = unpack(redis.call('MGET', mark, turn))
seen = seen or '0'

local reply, changed = {''}, {}
local function answer(outcome)
  reply[1] = string.format('%s %d %d %s', outcome, now, head, seen)
  return reply
end

-- Redis has lost this replica's writes, or has one that the replica never heard of.
local repeated = seen == serial
if head < tonumber(since) or (seen ~= last_swap and not repeated and (writes or since ~= '0')) then
  return answer('strayed')
end

if head > tonumber(since) then
  for _, name in ipairs(redis.call('ZRANGE', versions, '(' .. since, '+inf', 'BYSCORE')) do
    changed[name] = true
    reply[#reply + 1] = name
    reply[#reply + 1] = redis.call('HGET', records, name) or ''
  end
end
if not writes then
  return answer('read')
elseif repeated then
  return answer('swapped')
end

-- A replica that keeps losing takes a brief turn, so that a faster one cannot starve it.
if holder and holder ~= replica then
  return answer('busy')
end
for i = 2, first_write - 1 do
  if changed[ARGV[i]] then
    if insist == '1' then
      redis.call('SET', turn, replica, 'PX', 50)
    end
    return answer('lost')
  end
end

head, seen = math.max(head + 1, now), serial
local version = string.format('%d', head)
redis.call('SET', mark, serial, 'EX', 86400)
for i = first_write, #ARGV, 2 do
  local name, value = ARGV[i], ARGV[i + 1]
  redis.call('ZADD', versions, version, name)
  if value ~= '' then
    redis.call('HSET', records, name, value)
  else
    redis.call('HDEL', records, name)
    redis.call('ZADD', graves, version, name)
    for _, old in ipairs(redis.call('ZRANGE', graves, 0, now - 86400e6, 'BYSCORE', 'LIMIT', 0, 10)) do
      redis.call('ZREM', graves, old)
      if redis.call('HEXISTS', records, old) == 0 then
        redis.call('ZREM', versions, old)
      end
    end
  end
end
if holder then
  redis.call('DEL', turn)
end
return answer('swapped')
