#!/bin/bash
# node-tests SERVER
# Makes this guest a Kubernetes node, and watches what the DaemonSet does to the pods there.
# It needs kubelet, kubeconfig, static.json and the images' archives here.
set -eu
trap 'echo "failed at line $LINENO, with these MiB huge: $(huge)"; tail -n 30 ./*.log /var/log/pods/*/*/*.log' ERR

echo madvise >/sys/kernel/mm/transparent_hugepage/enabled
[ "$(cat /proc/sys/kernel/perf_event_paranoid)" = 3 ]
mount --make-rshared /
mkdir -p /etc/cni/net.d /etc/containerd /run
touch /etc/resolv.conf /etc/hosts
hostname lab
ip address add 10.0.2.15/24 dev eth0
ip link set eth0 up
# In place of kube-proxy.
ip address add 10.96.0.1/32 dev lo
socat TCP-LISTEN:443,fork,reuseaddr "TCP:$1" &

cat >/etc/cni/net.d/lab.conf <<END
{"cniVersion": "0.4.0", "name": "lab", "type": "ptp",
 "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}
END
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/service:1"
cni.bin_dir = "/usr/lib/cni"
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
enableServer: false
makeIPTablesUtilChains: false
staticPodPath: $PWD/static
registerWithTaints: [{key: lab, effect: NoSchedule}]
END
mkdir static
mv static.json static
containerd >containerd.log 2>&1 &
for image in ./*.tar; do
	ctr --connect-timeout 60s --namespace k8s.io images import "$image"
done
./kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip 10.0.2.15 >kubelet.log 2>&1 &

# Each pod's process has the pod's name as its last argument.
huge() {
	for pod in asks silent tight static; do
		pid=$(pgrep -f "private .*$pod") || pid=none
		awk '/AnonHugePages/ { printf "%d ", $2 / 1024 }' "/proc/$pid/smaps_rollup" 2>/dev/null || true
	done
}
taken_on() { cat /var/log/pods/pagefit_*/pagefit/*.log 2>/dev/null | grep -c 'tuning process'; }
until [ "$(huge)$(taken_on)" = "20 0 0 20 3" ]; do
	[ $SECONDS -lt 600 ]
	sleep 3
done
sleep 30
cat /var/log/pods/pagefit_*/pagefit/*.log
[ "$(huge)" = "20 0 0 20 " ]
