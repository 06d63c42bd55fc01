-- Records the rates that a table changed to last, and when.
--
-- KEYS: the table's announcement. Its value is three doubles (the time of the change in
-- microseconds, the longest refill period in milliseconds, and 1 once every bucket has been
-- converted), followed by the encoded rates.
-- ARGV: the encoded rates, their longest refill period, and 1 to record the end of the conversion.
-- The reply is 1 if the buckets still have to be converted.
local TTL_MILLIS = '2592000000' ---@type string 30 days
local rates = ARGV[1] ---@type string
local is_conversion_end = ARGV[3] == '1' ---@type boolean
local server_time = redis.call('TIME') ---@type string[]
local changed_at_micros = server_time[1] * 1000000 + server_time[2] ---@type number
local is_converted = false ---@type boolean

local announcement = redis.call('GET', KEYS[1]) or '' ---@type string
if string.sub(announcement, 25) == rates then
  local announced_at_micros, _, converted_flag = struct.unpack('>ddd', announcement)
  changed_at_micros = announced_at_micros
  is_converted = is_conversion_end or converted_flag == 1
elseif is_conversion_end then
  -- Another node has announced other rates since, and converts the buckets itself.
  return 0
end
local header = struct.pack('>ddd', changed_at_micros, tonumber(ARGV[2]), is_converted and 1 or 0) ---@type string
redis.call('SET', KEYS[1], header .. rates, 'PX', TTL_MILLIS)
return is_converted and 0 or 1
