-- Applies one operation to several buckets atomically. Each bucket has one or more quotas.
--
-- KEYS: two per bucket, its own key and its table's announcement; for `refund` and `reset`, the
-- invalidation log follows.
-- ARGV: the operation; the longest wait of `acquire` in nanoseconds; the log's capacity; then three
-- per bucket: its encoded rates, the cost, and its log entry.
-- The reply has two numbers per quota, from before the operation: the consumed token count, and the
-- nanoseconds accrued toward the next token.
--
-- A value is a timestamp, those two numbers for each quota, and the rates at which they were written.
-- Version 0.1.0 writes and reads only the first three doubles. The state is a token count and not
-- GCRA's arrival time, because a Unix time in nanoseconds exceeds 2^53, above which Lua is inexact.
--
-- Lua recreates every function and table on each call, so the path of an acquisition defines few.
local unpack_values = struct.unpack ---@type function
local pack_values = struct.pack ---@type function
local operation = ARGV[1] ---@type string
local bucket_count = #ARGV / 3 - 1 ---@type integer
local server_time = redis.call('TIME') ---@type string[]
local now_micros = server_time[1] * 1000000 + server_time[2] ---@type number

---@class Quota
---@field interval number the emission interval, in nanoseconds
---@field burst number
---@field consumed number above `burst` if the balance is negative
---@field accrued number nanoseconds, below `interval`

---Decodes the quotas of `rates`, which has 32 bytes for each. Their state is from `value` after
---`elapsed_micros`, or full if `value` is nil.
---@param rates string
---@param value string|nil
---@param elapsed_micros number
---@return Quota[]
local function decode_quotas(rates, value, elapsed_micros)
  local quotas = {} ---@type Quota[]
  for index = 1, #rates / 32 do
    local interval, burst = unpack_values('>dd', rates, 32 * index - 31)
    local consumed = 0 ---@type number
    local accrued = 0 ---@type number
    if value then
      consumed, accrued = unpack_values('>dd', value, 16 * index - 7)
      local elapsed_nanos = accrued + elapsed_micros * 1000 ---@type number
      accrued = math.fmod(elapsed_nanos, interval)
      consumed = consumed - math.floor((elapsed_nanos - accrued) / interval + 0.5)
      if consumed <= 0 then
        consumed = 0
        accrued = 0
      end
    end
    quotas[index] = { interval = interval, burst = burst, consumed = consumed, accrued = accrued }
  end
  return quotas
end

---Returns `value`, which was not written at `rates`, as it would be if its rates had changed to
---them at `changed_at_micros`. Returns nil if `value` is malformed.
---@param value string
---@param rates string
---@param changed_at_micros number
---@return string|nil
local function convert_value(value, rates, changed_at_micros)
  ---Returns `accrued * new_interval / old_interval`, rounded up. The product can exceed 2^53, so it
  ---is formed by binary long multiplication.
  ---@param accrued number
  ---@param old_interval number
  ---@param new_interval number
  ---@return number
  local function rescale_accrued(accrued, old_interval, new_interval)
    local quotient = 0 ---@type number
    local remainder = 0 ---@type number
    for exponent = select(2, math.frexp(new_interval)) - 1, 0, -1 do
      remainder = 2 * remainder + math.floor(new_interval / 2 ^ exponent) % 2 * accrued
      local carry = math.floor(remainder / old_interval) ---@type number
      quotient = 2 * quotient + carry
      remainder = remainder - carry * old_interval
    end
    return remainder > 0 and quotient + 1 or quotient
  end

  ---Gives `new` the consumed tokens of `old`. A smaller burst empties it, but adds no negative balance.
  ---@param old Quota
  ---@param new Quota
  ---@return nil
  local function copy_consumed_tokens(old, new)
    local overdraft = math.max(old.consumed - old.burst, 0) ---@type number
    new.consumed = math.min(old.consumed, new.burst + overdraft)
    if overdraft == 0 and new.consumed < old.consumed then return end
    new.accrued = rescale_accrued(old.accrued, old.interval, new.interval)
    if new.accrued >= new.interval then
      new.accrued = 0
      new.consumed = new.consumed - 1
    end
  end

  local new_quotas = decode_quotas(rates, nil, 0) ---@type Quota[]
  local old_count = (#value - 8) / 48 ---@type number
  if #value < 24 or (#value > 24 and old_count % 1 ~= 0) then return nil end
  local timestamp, first_consumed, first_accrued = unpack_values('>ddd', value)
  if #value == 24 then
    -- Version 0.1.0 does not store its rate, so the caller's applies.
    new_quotas[1].consumed = math.min(first_consumed, new_quotas[1].burst)
    new_quotas[1].accrued = math.min(first_accrued, new_quotas[1].interval - 1)
  else
    local old_rates = string.sub(value, -32 * old_count) ---@type string
    local old_quotas = decode_quotas(old_rates, value, math.max(changed_at_micros - timestamp, 0)) ---@type Quota[]
    timestamp = math.max(timestamp, changed_at_micros)
    -- Quotas are paired by name, the rest by period, and the rest in order, as in memory.
    local is_paired = {} ---@type table<Quota, boolean>
    for _, criterion in ipairs({ 'name', 'period', 'order' }) do
      for new_index, new in ipairs(new_quotas) do
        local new_period, new_name_hash = unpack_values('>dd', rates, 32 * new_index - 15)
        for old_index, old in ipairs(old_quotas) do
          local old_period, old_name_hash = unpack_values('>dd', old_rates, 32 * old_index - 15)
          local is_match = criterion == 'order' ---@type boolean
            or (criterion == 'name' and old_name_hash ~= 0 and old_name_hash == new_name_hash)
            or (criterion == 'period' and old_period == new_period)
          if is_match and not is_paired[old] and not is_paired[new] then
            is_paired[old] = true
            is_paired[new] = true
            copy_consumed_tokens(old, new)
          end
        end
      end
    end
  end
  local new_value = pack_values('>d', timestamp) ---@type string
  for _, quota in ipairs(new_quotas) do
    new_value = new_value .. pack_values('>dd', quota.consumed, quota.accrued)
  end
  return new_value
end

---@class Bucket
---@field quotas Quota[]
---@field timestamp number microseconds
---@field min_ttl_millis number
---@field has_current_rates boolean

local buckets = {} ---@type Bucket[]
local reply = { 0, 0 } ---@type number[]
local reply_length = 0 ---@type integer
local is_refused = false ---@type boolean
for index = 1, bucket_count do
  local rates = ARGV[3 * index + 1] ---@type string
  local stored = redis.call('MGET', KEYS[2 * index - 1], KEYS[2 * index]) ---@type (string|false)[]
  local value = stored[1] or nil ---@type string|nil
  local announcement = stored[2] ---@type string|false
  local is_announced = announcement and announcement:sub(25) == rates ---@type boolean
  local has_current_rates = value ~= nil and #value == 8 + 1.5 * #rates and value:sub(-#rates) == rates ---@type boolean
  if value and not has_current_rates then
    local announced_at_micros = is_announced and unpack_values('>d', announcement) or now_micros ---@type number
    value = convert_value(value, rates, math.min(announced_at_micros, now_micros))
  end
  -- No time accrues while the clock is behind the timestamp.
  local timestamp = value and unpack_values('>d', value) or now_micros ---@type number
  local elapsed_micros = now_micros > timestamp and now_micros - timestamp or 0 ---@type number
  local quotas = decode_quotas(rates, value, elapsed_micros) ---@type Quota[]
  -- If the caller's rates are outdated, the key must last as long as the announced ones need.
  local is_outdated = announcement and not is_announced and #announcement > 24 ---@type boolean
  buckets[index] = {
    quotas = quotas,
    timestamp = timestamp + elapsed_micros,
    min_ttl_millis = is_outdated and unpack_values('>d', announcement, 9) or 0,
    has_current_rates = has_current_rates,
  }

  local cost = ARGV[3 * index + 2] + 0 ---@type number
  for quota_index = 1, #quotas do
    local quota = quotas[quota_index] ---@type Quota
    reply[reply_length + 1] = quota.consumed
    reply[reply_length + 2] = quota.accrued
    reply_length = reply_length + 2
    if operation == 'acquire' or operation == 'charge' then
      quota.consumed = quota.consumed + cost
      if quota.consumed > quota.burst then
        local wait_nanos = (quota.consumed - quota.burst) * quota.interval - quota.accrued ---@type number
        is_refused = is_refused or (operation == 'acquire' and wait_nanos > tonumber(ARGV[2]))
        -- As in memory, the time to repay a negative balance is at most 2^62 ns.
        quota.consumed = math.min(quota.consumed, math.max(quota.burst, math.floor(2 ^ 62 / quota.interval)))
      end
    elseif operation == 'refund' and cost < quota.consumed then
      quota.consumed = quota.consumed - cost
    elseif operation == 'refund' or operation == 'reset' then
      quota.consumed = 0
      quota.accrued = 0
    end
  end
end
if is_refused or operation == 'read' then return reply end

-- A key lasts until every quota is full.
for index = 1, bucket_count do
  local bucket = buckets[index] ---@type Bucket
  local value = pack_values('>d', bucket.timestamp) ---@type string
  local refill_nanos = 0 ---@type number
  for quota_index = 1, #bucket.quotas do
    local quota = bucket.quotas[quota_index] ---@type Quota
    value = value .. pack_values('>dd', quota.consumed, quota.accrued)
    refill_nanos = math.max(refill_nanos, quota.consumed * quota.interval - quota.accrued)
  end
  if refill_nanos == 0 then
    redis.call('DEL', KEYS[2 * index - 1])
  elseif operation ~= 'convert' or not bucket.has_current_rates then
    local time_to_full_millis = refill_nanos / 1000000 + (bucket.timestamp - now_micros) / 1000 ---@type number
    -- The format truncates, so adding 2 leaves a margin of at least 1 ms.
    local ttl_millis = math.min(math.max(time_to_full_millis, bucket.min_ttl_millis) + 2, 2 ^ 52) ---@type number
    redis.call('SET', KEYS[2 * index - 1], value .. ARGV[3 * index + 1], 'PX', string.format('%d', ttl_millis))
  end
end

-- The scores of the log increase even if the clock does not.
if operation == 'refund' or operation == 'reset' then
  local LOG_TTL_MILLIS = 86400000 ---@type integer
  local log_key = KEYS[#KEYS] ---@type string
  local last_score = tonumber(redis.call('ZRANGE', log_key, -1, -1, 'WITHSCORES')[2]) or 0 ---@type number
  for index = 1, bucket_count do
    redis.call('ZADD', log_key, math.max(last_score, now_micros) + index, ARGV[3 * index + 3])
  end
  redis.call('ZREMRANGEBYRANK', log_key, 0, -ARGV[3] - 1)
  redis.call('PEXPIRE', log_key, LOG_TTL_MILLIS)
end
return reply
