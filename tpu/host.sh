#!/usr/bin/env bash
# The launcher runs this on each host. gcloud repeats a command whose connection drops, so each is safe to run twice.
# Usage: host.sh install BUNDLE | start LAUNCH_ID COMMAND... | status | log LINES | stop SIGNAL SECONDS [LAUNCH_ID]
set -euo pipefail
checkout=$HOME/jaxmodels
log=$HOME/jaxmodels.log
# In here: `lock`, held while the job lives; its process `group`; the `launch` that started it; the log's size at that
# time, `offset`; its `exit_status`; `stopped` if the user ended it; and until it starts, the hub `token`.
state=$HOME/.jaxmodels-job
(umask 077 && mkdir -p "$state")
cd "$state"

# A lock, unlike a process id, cannot outlive a reboot or come to mean another process.
is_running() { ! flock --shared --nonblock lock true; }

refuse() {
    echo "A job is already running on this host."
    exit 1
}

# One line for each redraw of a progress bar.
this_launchs_log() { tail -c "+$(($(<offset) + 1))" "$log" | tr '\r' '\n' | grep -av '^ *$'; }

# Runs from the unpacked bundle, which holds `jaxmodels`, `sent`, `replaced` and perhaps `token`.
install() {
    local bundle=$1
    ! is_running || refuse
    mkdir -p "$checkout"
    touch sent
    # Only what an earlier launch sent is removed: runs may live in the checkout too.
    cat sent "$bundle/replaced" | (cd "$checkout" && xargs -0 rm -rf --)
    cp "$bundle/sent" sent
    cp -a "$bundle/jaxmodels/." "$checkout"
    rm -f token
    "$checkout/tpu/setup.sh"
    [[ ! -f $bundle/token ]] || mv "$bundle/token" token
}

start() {
    [[ ! -f launch || $(<launch) != "$1" ]] || return 0
    exec 9>lock
    flock --wait 2 9 || refuse
    rm -f exit_status stopped
    echo "== $(date -u '+%F %T') UTC: ${*:2}" >>"$log"
    wc -c <"$log" >offset
    if [[ -f token ]]; then
        HF_TOKEN=$(<token)
        export HF_TOKEN
        rm token
    fi
    # The inner shell inherits the lock, and outlasts SIGTERM to record how the job ends.
    # shellcheck disable=SC2016
    PATH=$checkout/.venv/bin:$PATH setsid bash -c 'trap : TERM; (cd "$0" && exec "$@"); echo $? >exit_status' \
        "$checkout" "${@:2}" </dev/null >>"$log" 2>&1 &
    echo $! >group
    echo "$1" >launch
}

# Prints a state, a tab, and the newest line of the log.
status() {
    local found progress
    [[ -f launch ]] || { echo none && return; }
    if is_running; then
        # The progress bar shows a loss once a step is done.
        progress=$(this_launchs_log | grep -ac '^Training.*loss' || true)
        if ((progress)); then found=training; else found=starting; fi
    else
        case $(cat exit_status 2>/dev/null) in
            0) found=finished ;;
            # SIGTERM, or no record because of a reboot or `stop --force`.
            143 | '') if [[ -f stopped ]]; then found=stopped; else found=interrupted; fi ;;
            *) found=failed ;;
        esac
    fi
    printf '%s\t%s\n' "$found" "$(this_launchs_log | tail -n 1)"
}

show_log() {
    [[ -f launch ]] || { echo none && return; }
    this_launchs_log | tail -n "$1" || true
    [[ ! -s exit_status ]] || echo "The job exited with status $(<exit_status)."
}

# With a launch's id, it spares a job that another launch started.
stop() {
    is_running && [[ -z ${3:-} || $(<launch) == "$3" ]] || return 0
    touch stopped
    kill "-$1" -- "-$(<group)" 2>/dev/null || true
    flock --shared --wait "$2" lock true || true
}

case ${1:-} in
    install | start | status | stop) "$@" ;;
    log) show_log "$2" ;;
    *) echo "Unknown command '${1:-}'. This script is for launch.sh and job.sh to run." >&2 && exit 2 ;;
esac
