#!/bin/sh
# load.sh NAME [prepare]
# A few seconds of one program with much code. It runs in a folder of its own, and takes the
# program's large files from the folder $COPY if they are there. Only pgbench has a client.
# $SCALE makes it about that many times as long.
set -eu
here=$(dirname "$0")
COPY=${COPY:-/nonexistent}
SCALE=${SCALE:-1}
PATH=$COPY:$COPY/bin:$(echo /usr/lib/postgresql/*/bin /usr/lib/jvm/java-17-*/bin | tr ' ' :):/usr/sbin:$PATH
export LD_LIBRARY_PATH="$COPY"

# Runs pgbench with these options against a server of its own.
serve() {
	postgres -F -D data -k "$PWD" -h '' 2>log &
	until pg_isready -q -h "$PWD"; do sleep 0.02; done
	pgbench -n -h "$PWD" "$@" postgres >/dev/null
	kill -INT $!
	wait
}

case "$1${2+ $2}" in
ceiling) exec ceiling "$SCALE" ;;
cc1plus) exec g++ -B "$COPY/" -O1 -DSCALE="$SCALE" -S -o - "$here/load.cc" ;;
clang) exec clang++ -std=c++17 -O2 -DSCALE="$SCALE" -S -o - "$here/load.cc" ;;
"postgres prepare")
	initdb -A trust --no-sync --no-locale data >/dev/null
	python3 "$here/write.py" sql "$SCALE" >input
	;;
postgres) exec postgres --single -F -D data postgres <input ;;
"pgbench prepare")
	initdb -A trust --no-sync --no-locale data >/dev/null
	serve -i -s 2 2>/dev/null
	;;
pgbench) serve -S -c 2 -t $((15000 * SCALE)) ;;
"mariadb prepare")
	mkdir -p data/shop
	{ echo 'use shop;' && python3 "$here/write.py" sql "$SCALE"; } >input
	;;
mariadb)
	exec mariadbd --no-defaults --bootstrap --datadir="$PWD/data" --innodb-use-native-aio=0 \
		--innodb-log-file-size=8M --innodb-flush-method=nosync --tmpdir="$PWD" <input
	;;
node) exec node "$here/load.js" "$SCALE" ;;
"javac prepare") python3 "$here/write.py" java "$SCALE" >Load.java ;;
javac) exec javac -J-XX:+UseSerialGC -J-XX:-UsePerfData Load.java ;;
"build prepare") echo '#include <map>
int f(std::map<int, int> &m) { return m[1] + m.count(2); }' >small.cc ;;
build) seq $((20 * SCALE)) | xargs -P2 -I{} g++ -B "$COPY/" -O1 -S -o /dev/null small.cc ;;
*" prepare") ;;
*) echo "load.sh: $1 is no workload" >&2 && exit 2 ;;
esac
