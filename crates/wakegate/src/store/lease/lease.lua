-- Leases on a start/stop backend, and the lock that serializes its start and stop commands.
--
-- Nodes can differ in a backend's launch hash or in its function name, so it has keys for both.
--
-- KEYS: the lease set (holders, scored by expiry time) and the lock for the launch hash; the same
-- two for the function name; and the marker that exists while the backend is running.
-- ARGV: the operation, the holder id, the TTL in milliseconds, and 1 if the function name now refers
-- to another backend.
local lease_keys = { KEYS[1], KEYS[3] } ---@type string[]
local lock_keys = { KEYS[2], KEYS[4] } ---@type string[]
local running_key = KEYS[5] ---@type string
local operation = ARGV[1] ---@type string
local holder_id = ARGV[2] ---@type string
local ttl_millis = assert(tonumber(ARGV[3])) ---@type number
local is_name_reassigned = ARGV[4] == '1' ---@type boolean
-- The marker expires after the leases, so that a polling node still finds it after the last expires.
local running_ttl_millis = 6 * ttl_millis ---@type number
local server_time = redis.call('TIME') ---@type string[]
local now_millis = server_time[1] * 1000 + math.floor(server_time[2] / 1000) ---@type number

---@param command string
---@param keys string[]
---@param ... string|number
---@return string|number|boolean|table reply for the second key
local function call_on_both_keys(command, keys, ...)
  redis.call(command, keys[1], ...)
  return redis.call(command, keys[2], ...)
end

---@param command string
---@param ... number
---@return nil
local function call_on_owned_locks(command, ...)
  for _, lock_key in ipairs(lock_keys) do
    if redis.call('GET', lock_key) == holder_id then redis.call(command, lock_key, ...) end
  end
end

---@return boolean
local function try_acquire_lock()
  for _, lock_key in ipairs(lock_keys) do
    local owner_id = redis.call('GET', lock_key) ---@type string|false
    if owner_id and owner_id ~= holder_id then return false end
  end
  call_on_both_keys('SET', lock_keys, holder_id, 'PX', ttl_millis)
  return true
end

---@param lease_key string
---@return boolean
local function has_other_member(lease_key)
  local own_count = redis.call('ZSCORE', lease_key, holder_id) and 1 or 0 ---@type integer
  return redis.call('ZCARD', lease_key) > own_count
end

---@return boolean
local function has_other_holders()
  if has_other_member(lease_keys[1]) then return true end
  return not is_name_reassigned and has_other_member(lease_keys[2])
end

---@return boolean
local function has_leases()
  if is_name_reassigned then return redis.call('EXISTS', lease_keys[1]) > 0 end
  return redis.call('EXISTS', lease_keys[1], lease_keys[2]) > 0
end

---@return nil
local function write_lease()
  call_on_both_keys('ZADD', lease_keys, now_millis + ttl_millis, holder_id)
  call_on_both_keys('PEXPIRE', lease_keys, ttl_millis)
  redis.call('SET', running_key, '1', 'PX', running_ttl_millis)
end

---@return string reply 'ok' if the caller now has the lock and must stop the backend
local function try_begin_stop()
  if redis.call('EXISTS', running_key) == 0 then return 'stopped' end
  if has_leases() then
    -- The other holders may use another upstream address, and so renew a different marker.
    redis.call('PEXPIRE', running_key, running_ttl_millis)
    return 'busy'
  end
  if not try_acquire_lock() then return 'busy' end
  redis.call('DEL', running_key)
  return 'ok'
end

call_on_both_keys('ZREMRANGEBYSCORE', lease_keys, '-inf', now_millis)
if operation == 'acquire-lease' then
  if not try_acquire_lock() then return 'busy' end
  write_lease()
elseif operation == 'renew-lease' then
  write_lease()
  call_on_owned_locks('PEXPIRE', ttl_millis)
elseif operation == 'renew-lock' then
  call_on_owned_locks('PEXPIRE', ttl_millis)
elseif operation == 'release-lock' then
  call_on_owned_locks('DEL')
elseif operation == 'cancel-lease' then
  call_on_both_keys('ZREM', lease_keys, holder_id)
  if not has_leases() then redis.call('DEL', running_key) end
  call_on_owned_locks('DEL')
elseif operation == 'release-lease' then
  -- If the store has lost this holder's lease, it may have lost those of other holders too.
  if call_on_both_keys('ZREM', lease_keys, holder_id) == 0 then return 'unknown' end
  return try_begin_stop()
elseif operation == 'try-begin-stop' then
  return try_begin_stop()
elseif operation == 'query-holders' then
  if has_other_holders() then return 'busy' end
else
  return redis.error_reply('unknown lease operation: ' .. operation)
end
return 'ok'
