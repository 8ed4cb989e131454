-- Writes a set of records if none that was read has changed, and returns all that others have changed.
-- It knows nothing of what the records mean.
local records, versions, graves, mark, turn = unpack(KEYS)
local since, replica, last_swap, insist, reads = tonumber(ARGV[1]), ARGV[2], ARGV[3], ARGV[4], tonumber(ARGV[5])
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local head = tonumber(redis.call('ZRANGE', versions, -1, -1, 'WITHSCORES')[2] or 0)
local seen = redis.call('GET', mark) or '0'

-- Redis has lost this replica's writes, or has one that the replica never heard of.
if since > 0 and (seen ~= last_swap or head < since) then
  return {'strayed', now, head, seen, {}}
end

local changed, changes = {}, {}
if head > since then
  for _, name in ipairs(redis.call('ZRANGE', versions, string.format('(%.0f', since), '+inf', 'BYSCORE')) do
    changed[name] = true
    changes[#changes + 1] = name
    changes[#changes + 1] = redis.call('HGET', records, name) or ''
  end
end
if #ARGV == 5 + reads then
  return {'read', now, head, seen, changes}
end

-- A replica that keeps losing takes a brief turn, so that a faster one cannot starve it.
local holder = redis.call('GET', turn)
if holder and holder ~= replica then
  return {'busy', now, head, seen, changes}
end
for i = 6, 5 + reads do
  if changed[ARGV[i]] then
    if insist == '1' then
      redis.call('SET', turn, replica, 'PX', 50)
    end
    return {'lost', now, head, seen, changes}
  end
end

head = math.max(head + 1, now)
seen = string.format('%d', seen + 1)
redis.call('SET', mark, seen, 'EX', 86400)
for i = 6 + reads, #ARGV, 2 do
  local name, value = ARGV[i], ARGV[i + 1]
  redis.call('ZADD', versions, head, name)
  if value ~= '' then
    redis.call('HSET', records, name, value)
  else
    redis.call('HDEL', records, name)
    redis.call('ZADD', graves, head, name)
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
return {'swapped', now, head, seen, changes}
