-- One rate-limit decision, which takes from all the limits or from none, on the server's clock.
-- The arithmetic is that of seawall/_policies/rate_limit, in microseconds.
-- KEYS has a key for each limit. ARGV[1] packs the cost, the units ahead and the slack, and then the limits.
-- The reply is "wait left reset place", for the tightest limit. Numbers are packed, since printing one is slow.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local cost, ahead, slack = struct.unpack('<ddd', ARGV[1])
local call, ceil, floor, format = redis.call, math.ceil, math.floor, string.format

local function lifetime(microseconds)
  return format('%d', microseconds / 1000 + 1000)
end

-- Each algorithm returns the wait, the units left and the time until all are back.
-- It takes the cost only if `take` is true and there is no wait.

-- The state is a time and the debt at that time: as one number it would not fit in a double.
local function bucket(key, take, burst, scale, unit, leaky)
  local debt, state = 0, call('GET', key)
  if state then
    local at, owed = struct.unpack('<dd', state)
    debt = owed - (now - at) * scale
    if -debt > slack * scale then debt = 0 end
  end
  local excess = debt + (ahead + (leaky and 1 or cost) - burst) * unit
  local wait = excess > 0 and ceil(excess / scale) or 0
  if take and wait == 0 then
    debt = debt + cost * unit
    call('PSETEX', key, lifetime(debt / scale), struct.pack('<dd', now, debt))
  end
  if debt <= 0 then return wait, burst, 0 end
  return wait, math.max(0, burst - ceil(debt / unit)), ceil(debt / scale)
end

local function fixed_window(key, take, count, period)
  local ends, used, wait, state = 0, 0, 0, call('GET', key)
  if state then ends, used = struct.unpack('<dd', state) end
  if ends <= now then ends, used = now + period, 0 end
  local excess = used + ahead + cost - count
  if excess > 0 then
    wait = ends - now + floor((excess - 1) / count) * period
  elseif take then
    used = used + cost
    call('PSETEX', key, lifetime(ends - now), struct.pack('<dd', ends, used))
  end
  return wait, count - used, used > 0 and ends - now or 0
end

-- A sorted set of calls by time. A member is the running total of units after the call, its time, and the total before
-- it. Big-endian, so that calls of one microsecond sort in order.
local function sliding_window(key, take, count, period)
  local function call_at(rank)
    local member = call('ZRANGE', key, rank, rank)[1]
    if member then return struct.unpack('>ddd', member) end
    return 0, now, 0
  end
  call('ZREMRANGEBYSCORE', key, '-inf', format('%d', now - period))
  local total, newest = call_at('-1')
  local first_total, entered, gone = call_at('0')
  local used, wait = total - gone, 0
  local excess = used + ahead + cost - count
  if excess > 0 then
    local older = (excess - 1) % count
    if older >= used then
      entered = now
    elseif gone + older >= first_total then
      local low, high = 1, call('ZCARD', key) - 1
      while low < high do
        local middle = floor((low + high) / 2)
        if call_at(middle) > gone + older then high = middle else low = middle + 1 end
      end
      entered = select(2, call_at(low))
    end
    wait = entered + (floor((excess - 1) / count) + 1) * period - now
  elseif take then
    -- The server's clock may be set back, and the totals must stay in order.
    used, newest = used + cost, math.max(now, newest)
    call('ZADD', key, format('%d', newest), struct.pack('>ddd', total + cost, newest, total))
    call('PEXPIRE', key, lifetime(newest + period - now))
  end
  return wait, count - used, used > 0 and newest + period - now or 0
end

local function decide(take)
  local tightest, wait, left, reset
  local position = 25
  for place = 1, #KEYS do
    local kind, size, first, second
    kind, size, first, second, position = struct.unpack('<c1ddd', ARGV[1], position)
    local algorithm = kind == 'f' and fixed_window or kind == 's' and sliding_window or bucket
    local its_wait, its_left, its_reset = algorithm(KEYS[place], take, size, first, second, kind == 'l')
    if not tightest or its_wait > wait
        or its_wait == wait and (its_left < left or its_left == left and its_reset > reset) then
      tightest, wait, left, reset = place, its_wait, its_left, its_reset
    end
  end
  return wait, left, reset, tightest
end

return {ok = format('%d %d %d %d', decide(#KEYS == 1 or decide(false) == 0))}
