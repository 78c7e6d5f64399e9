#!/bin/sh
# redis.sh read|churn KEYS OPERATIONS
# Starts a private Redis, loads it and drives it from a server-side script.
set -eu
dir=$(mktemp -d)
trap 'rm -rf "$dir"' EXIT
redis-server --port 0 --unixsocket "$dir/socket" --dir "$dir" --save '' \
	--enable-debug-command yes --busy-reply-threshold 600000 >/dev/null &
cli() { redis-cli -s "$dir/socket" "$@"; }
until cli ping >/dev/null 2>&1; do sleep 0.01; done
case $1 in
read)
	cli debug populate "$2" key 64
	cli eval "local n = 0
		for _ = 1, $3 / 50 do
			local keys = {}
			for i = 1, 50 do keys[i] = string.format('key:%d', math.random($2) - 1) end
			n = n + redis.call('exists', unpack(keys))
		end
		return n" 0
	;;
churn)
	# Each round fills the cache with larger values, and then all but one in 16 expire.
	for round in $(seq "$3"); do
		cli debug populate "$2" "$round" $((round * 4096 + 12000))
		cli eval "for i = 0, $2 - 1 do
			if i % 16 > 0 then redis.call('del', '$round:' .. i) end
		end" 0
		cli memory purge
		sleep 0.5
	done
	cli dbsize
	;;
esac
cli shutdown nosave
wait
