# shellcheck shell=dash
# Runs a guest's command, leaves its output and status for the host, and stops the guest.
export HOME=/root LANG=C.UTF-8 PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
busybox=/run/busybox
job=/run/job

# Pipes, because a command that opens /dev/stdout would truncate a file.
$busybox mkfifo /run/stdout /run/stderr
$busybox cat /run/stdout >>$job/stdout &
stdout_relay=$!
$busybox cat /run/stderr >>$job/stderr &
stderr_relay=$!

/bin/sh $job/command.sh </dev/null >/run/stdout 2>/run/stderr
status=$?

# What the command left running would hold the pipes open.
for process in /proc/[0-9]*; do
    case ${process#/proc/} in
    "$$" | "$stdout_relay" | "$stderr_relay") ;;
    *) kill -KILL "${process#/proc/}" 2>/dev/null ;;
    esac
done
wait $stdout_relay $stderr_relay
echo $status >$job/status
$busybox reboot -f
