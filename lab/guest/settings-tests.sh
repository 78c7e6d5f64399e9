#!/bin/busybox sh
# shellcheck shell=dash
# settings-tests [series]: with the argument, only the checks of the pagefit kernel and of calls.
# pagefit under the settings that only a guest may change. Run it as root, with a user named user.
echo 1 >/proc/sys/kernel/yama/ptrace_scope
echo 3 >/proc/sys/kernel/perf_event_paranoid
thp=/sys/kernel/mm/transparent_hugepage coalesce=/sys/kernel/mm/coalesce failed=
# A program that moves between nodes spreads its blocks over them, and those are left alone.
near=
[ ! -d /sys/devices/system/node/node1 ] || near='numactl --preferred=0'

# check NAME WORDS SCRIPT: as an ordinary user or as $user, SCRIPT must succeed and say WORDS.
check() {
	# shellcheck disable=SC2086 # a command and its option
	if ${under-} $near busybox su "${user-user}" -c "export PATH=$PATH SLOW=1; cd /tmp; $3" >/log 2>&1 && grep -q "$2" /log; then
		echo "ok      $(uname -mr): $1"
	else
		echo "FAILED  $(uname -mr): $1"
		sed 's/^/  /' /log
		failed=yes
	fi
}

echo madvise >$thp/enabled
[ ! -d $coalesce ] || check 'doctor lists the switches' 'text [a-z]*, text_padding gaps' 'pagefit doctor'
# shellcheck disable=SC2016 # the shell that footprint starts expands these
if [ -e $coalesce/fold ]; then
	echo prctl | tee $coalesce/fold $coalesce/place >/dev/null
	check 'doctor finds the pagefit kernel' 'pages under pagefit run' 'pagefit doctor'
	check 'nothing folds unasked' '100% 4 KiB' 'footprint -c "pagefit show \$PPID" ascending 16'
	check 'run asks for 64 KiB, and show shows it' '% 64 KiB' \
		'pagefit run --huge-budget 0 -- footprint -c "pagefit show \$PPID" ascending 16'
	echo always >$thp/enabled
	check 'under THP always it gets 32 MiB pages' '100% 32 MiB' \
		'pagefit run -- footprint -c "pagefit show \$PPID" ascending 128'
	echo madvise >$thp/enabled
	check 'the summary says that they were on' 'pages were on' 'pagefit run -- true'
	echo never >$coalesce/place
	check 'doctor says how to switch it on' 'fix: echo prctl | sudo tee [a-z/]*/place$' 'pagefit doctor'
	echo prctl >$coalesce/place
fi
# perf events are denied here, and then allowed. CALLS says how many the program makes.
for level in 3 2; do
	echo $level >/proc/sys/kernel/perf_event_paranoid
	check "no call is cut short, with perf_event_paranoid on $level" 'became huge' \
		"pagefit run -- env transfers ${CALLS-5000}"
done
echo 3 >/proc/sys/kernel/perf_event_paranoid
if [ "${1-}" = series ]; then
	[ -z "$failed" ]
	exit
fi
check 'doctor names the perf setting' 'perf_event_paranoid is 3' 'pagefit doctor'
# Those guests' CPUs take turns, so a prefault stalls the program for longer than the faults that
# it spares, and pagefit rightly makes few.
if [ "$(uname -m)" = x86_64 ]; then
	check 'a fill is met by huge pages or has some prefaults, under Yama' '^met$\|"filled_ahead":[1-9]' \
		'pagefit run --json -- sh -c "fills fill && echo met; true"'
else
	check 'a fill is met by huge pages, under Yama' 'on huge' 'pagefit run -- sh -c "fills fill; exit"'
fi
check 'dense memory needs no samples' '"sampler": *null' 'pagefit run --json -- memory chase'
check 'memory that was not written since a fork is collapsed' 'on huge' 'pagefit run -- obstacles after-fork'
check 'ptrace samples find the hot memory' 'timer (ptrace)' \
	'pagefit run --pause-threads --json -- memory chase'
if [ -d /sys/devices/system/node/node1 ]; then
	# The kernel itself would move pages between the nodes.
	echo 0 >/proc/sys/kernel/numa_balancing
	# nodes POLICY STRIDE FIRST HUGE: FIRST percent must be on node 0 with pagefit and without, and
	# with it HUGE percent must be huge.
	nodes() {
		check "NUMA placement stays: $1, in turns of $2 KiB" "^$3 0 $3 $4\$" "
			$1 hazards nodes $2 0 >alone && $1 pagefit run -- hazards nodes $2 $4 >tuned &&
			echo \$(cat alone tuned)"
	}
	preferred=$near near=
	nodes env 32768 50 100
	nodes env 3072 51 65
	nodes 'numactl --interleave=all' 32768 50 0
	nodes 'numactl --membind=1' 32768 0 100
	nodes 'deny move_pages errno numactl --interleave=all' 32768 50 0
	nodes 'deny move_pages errno numactl --membind=1' 32768 0 100
	# shellcheck disable=SC2016 # root's shell expands it
	user=root check 'NUMA placement stays under attach' '^51 65$' \
		'hazards nodes 3072 65 & deny perf_event_open errno pagefit attach $! --stall-limit 100ms; wait'
	near=$preferred
fi
echo 2 >/proc/sys/kernel/perf_event_paranoid
check 'perf samples find the hot memory' '"timer"' 'pagefit run --json -- memory chase'
# shellcheck disable=SC2016 # the user's shell expands these
check 'a killed tuner leaves the result right' 'survived' '
	right=$(conduct churn 4)
	mkfifo tuner
	for i in $(seq 10); do
		pagefit run -q --budget 16M -- sh -c "echo \$PPID >tuner; conduct churn 4; exit" >result &
		read -r pid <tuner
		usleep $((i * i * 2000))
		kill -9 $pid && echo survived
		wait $! && [ "$(cat result)" = "$right" ] || exit 1
	done'

echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/tight
echo 76M >/sys/fs/cgroup/tight/memory.max
echo $$ >/sys/fs/cgroup/tight/cgroup.procs
check 'nothing is added near a cgroup limit' 'memory limit' 'pagefit run -- memory chase small'
echo $$ >/sys/fs/cgroup/cgroup.procs

echo always >$thp/enabled
# The pagefit kernel would give these small mappings no huge pages.
[ ! -e $coalesce/tlb_entries ] || echo 0 >$coalesce/tlb_entries
check 'a test that starts from small pages has something to show' 'huge pages (100%)' \
	'SMALL_PAGES=1 pagefit run -- memory chase 2>&1 | tee said; ! grep -q "huge without" said'
check 'THP always bloats a program that runs alone' 'expected peak' '! fills bloat'
if pagefit doctor | grep -q '^ok  giving back'; then
	check 'bloat is stopped and given back' 'stop their waste' 'pagefit run -- fills bloat'
else
	check 'bloat is stopped' 'stop their waste' 'pagefit run -- fills bloat kept'
fi

# khugepaged would fill the freed parts again, which is new waste.
echo 0 >$thp/khugepaged/max_ptes_none
# shellcheck disable=SC2016 # the inner shell expands these
user=root check 'what was freed of a huge page is found and given back' '^112 0$' '
	wasted() { pagefit show --json $p | tr ,: "\n " | awk "/wasted/ { print int(\$2 / 1048576); exit }"; }
	mkfifo in out; NO_ADVICE=1 waste holds 64 freed <in >out & p=$!; exec 3>in; read -r _ <out
	before=$(wasted); pagefit attach $p --for 5s --stall-limit 100ms && echo $before $(wasted)'
echo 511 >$thp/khugepaged/max_ptes_none
if pagefit doctor | grep -q '^ok  giving back'; then
	# shellcheck disable=SC2016
	user=root check 'attach gives back what THP always wastes, and stops no thread' 'given back' '
		mkfifo ready; NO_ADVICE=1 waste shrinks 64 >ready & p=$!; read -r _ <ready; rm ready
		pagefit attach $p --stall-limit 100ms && wait $p'
fi
check 'THP always gives a service of 12 MiB sixteen times that' 'holds 192' 'NO_ADVICE=1 waste grows 12'
echo 96M >/sys/fs/cgroup/tight/memory.max
echo $$ >/sys/fs/cgroup/tight/cgroup.procs
check 'under pagefit it survives in a cgroup of 96 MiB' holds 'NO_ADVICE=1 pagefit run -- waste grows 12'
echo $$ >/sys/fs/cgroup/cgroup.procs

echo never >$thp/enabled
check 'THP never is respected' 'set to never' 'pagefit run -- memory untouched'
check 'a flag overrides it' '64 MiB of' 'pagefit run --despite-never -- memory chase'
if [ -e $thp/hugepages-64kB/enabled ]; then
	echo madvise >$thp/hugepages-64kB/enabled
	check 'an mTHP size is used' 'advised to take' 'pagefit run -- fills mthp'
fi

echo madvise >$thp/enabled
under='fragment -u 99'
# shellcheck disable=SC2016 # the user's shell expands these
check 'in fragmented memory pagefit backs off and says why' 'fragmented' '
	failures() { awk "/^thp_collapse_alloc_failed/ { print \$2 }" /proc/vmstat; }
	before=$(failures)
	pagefit run -- memory starved && [ $(($(failures) - before)) -le 12 ]'

[ -z "$failed" ]
