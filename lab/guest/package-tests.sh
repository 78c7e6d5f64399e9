#!/bin/bash
# package-tests OLD.deb NEW.deb
# Installs, upgrades and removes pagefit's package, under systemd.
# shellcheck disable=SC2016 # eventually() expands them
set -eEu
trap 'echo "failed at line ${BASH_LINENO[*]} $LINENO, with $(huge) MiB"; journalctl -u pagefit -u db --no-pager | tail -40' ERR
rm /usr/local/bin/pagefit
# The guest's packages were unpacked, so dpkg knows none of them.
dpkg() { command dpkg --force-depends "$@" 2>&1; }
config=/etc/pagefit/daemon.toml

eventually() {
	for ((end = SECONDS + 150; SECONDS < end; )); do
		! eval "$1" || return 0
		sleep 0.5
	done
	false
}
main_pid() { systemctl show --value -p MainPID "$1"; }
huge() { awk '/AnonHugePages/ { print $2 / 1024 }' "/proc/$(main_pid db)/smaps_rollup"; }
metric() { wget -qO- http://127.0.0.1:9477/metrics | awk "/^pagefit_$1/ { print \$2 + 0 }"; }
ok() { echo "ok      $*"; }

echo madvise >/sys/kernel/mm/transparent_hugepage/enabled
dpkg -i "$1"
systemctl is-enabled pagefit
[ "$(wget -qO- http://127.0.0.1:9477/health)" = ok ]
zcat /usr/share/man/man1/pagefit-daemon.1.gz | grep -q observe
bash -c '. /usr/share/bash-completion/completions/pagefit; complete -p pagefit'
grep CapEff "/proc/$(main_pid pagefit)/status"
ok "it is installed and running"

sed -i '1i interval = "1s"\nstall_limit = "250ms"\nothers = "ignore"' $config
printf '[[rule]]\nunit = "db"\n' >>$config
systemctl reload pagefit
systemd-run --unit=db --uid=user /usr/local/bin/service private
[ "$(cat /proc/sys/kernel/perf_event_paranoid)" = 3 ]
eventually 'metric service_unmet_gain | grep -qv "^0$"'
sleep 5
[ "$(huge)" = 0 ]
ok "another user's unit is only observed, with Debian's perf_event_paranoid"

sed -i 's/^observe_only = true/observe_only = false/' $config && systemctl reload pagefit
eventually '[ "$(huge)" = 64 ]'
ok "one line turns tuning on"

echo 'budget = 3' >>$config
systemctl reload pagefit && false
journalctl -u pagefit | grep -q "line $(wc -l <$config)"
sed -i '$d' $config
ok "a wrong config is refused"

before=$(main_pid pagefit)
eventually '[ "$(metric plans)" = 1 ]'
dpkg -i "$2"
[ "$(main_pid pagefit)" != "$before" ] && grep -q '"db"' $config
eventually '[ "$(metric huge_bytes) $(metric plans)" = "67108864 1" ]'
ok "an upgrade keeps the config, the plans and the count"

systemctl stop db
systemd-run --unit=db --uid=user -p SystemCallFilter=@system-service /usr/local/bin/service private
eventually '[ "$(huge)" -ge 64 ]'
journalctl -u pagefit | grep 'db.service/service: tuning process .*, from its plan'
eventually 'metric service_gain | grep -qv "^0$"'
ok "a restarted unit has its plan, and is sampled by perf despite its seccomp filter"

systemd-run --unit=hog -p MemoryHigh=24M /usr/local/bin/service private
eventually '[ "$(metric pressed)" = 1 ]'
systemctl kill -s KILL hog
eventually '[ "$(metric pressed)" = 0 ]'
ok "it feels real memory pressure"

db=$(main_pid db)
dpkg -r pagefit
systemctl is-active pagefit && false
[ -f $config ] && [ ! -e /usr/bin/pagefit ] && [ "$(main_pid db)" = "$db" ] && [ "$(huge)" -ge 64 ]
dpkg -P pagefit
[ ! -e /var/lib/pagefit ]
[ -z "$(find /etc /var/lib/systemd /usr/share -name '*pagefit*' | tee /dev/stderr)" ]
ok "it is removed, and the service runs on"
