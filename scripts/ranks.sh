# shellcheck shell=bash
# Shared by launch_local.sh and launch_hosts.sh: start ranks, label their output, pass signals on, and end them together.
#
# Each rank runs under a shell that reads its orders from standard input: first the command, then one signal name a
# line. That is the same here and over SSH, which carries no signals, and no login shell ever parses an argument.

port=${MASTER_PORT:-$((61440 + RANDOM % 4096))}
grace_seconds=5
order_pipes=() # by rank, for those still running

fail() {
  printf '%s: error: %s\n' "${0##*/}" "$1" >&2
  exit 2
}

note() { printf '%s: %s\n' "${0##*/}" "$1" >&2 || true; }

require_count() { [[ $2 =~ ^[1-9][0-9]{0,5}$ ]] || fail "$1 must be a whole number, 1 or more, but is '$2'."; }

((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] >= 404)) || fail "This needs bash 4.4 or newer, and has $BASH_VERSION."

# Sets `command`. Calls the launcher's `take_option NAME VALUE` for each option that is not common to both.
read_arguments() {
  while [[ ${1:-} == -* && $1 != -- ]]; do
    local name=${1%%=*} value
    name=${name//_/-}
    if [[ $name == -h || $name == --help ]]; then
      sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
      exit 0
    elif [[ $1 == *=* ]]; then
      value=${1#*=}
    elif [[ $name == --dry-run ]]; then
      value=true
    else
      (($# > 1)) || fail "$1 needs a value. See --help."
      shift
      value=$1
    fi
    shift
    case $name in
      --port) port=$value ;;
      --grace) grace_seconds=$value ;;
      *) take_option "$name" "$value" || fail "$name is not an option of the launcher. See --help." ;;
    esac
  done
  [[ ${1:-} != -- ]] || shift
  (($#)) || fail "Name a command to run, such as: jaxgpt train --config=tiny. See --help."
  require_count --port "$port"
  require_count --grace "$grace_seconds"
  # shellcheck disable=SC2034 # the launcher reads it
  command=("$@")
}

# --- These three run where the rank does.

label_lines() {
  local line
  # Goes on reading when nobody listens, so that a rank that has lost its launcher can still save.
  while IFS= read -r line || [[ -n $line ]]; do printf '[%s] %s\n' "$1" "$line" 2>/dev/null; done
  return 0
}

obey_orders() {
  local folder=$1 child relay signal status
  shift
  cd -- "$folder" || return
  set -m # a process group of its own, so that signals reach what the command starts
  (trap - HUP INT TERM USR1 PIPE && exec env PYTHONUNBUFFERED=1 "$@") </dev/null &
  child=$!
  set +m
  {
    while read -r signal; do kill -s "$signal" -- "-$child"; done
    kill -TERM -- "-$child" # the launcher is gone
  } <&0 >/dev/null 2>&1 &
  relay=$!
  disown "$relay"
  wait "$child" 2>/dev/null
  status=$?
  # A wrapper script dies of a request to stop while its trainer is still saving. Otherwise, leave nothing behind.
  if ((status != 128 + $(kill -l TERM) && status != 128 + $(kill -l USR1))); then
    kill -KILL -- "$relay" "-$child" 2>/dev/null
  fi
  return "$status"
}

run_rank() {
  local rank=$1
  shift
  trap '' HUP INT TERM USR1 PIPE
  set -o pipefail
  { obey_orders "$@" 2>&1 >&3 3>&- | label_lines "$rank" >&2; } 3>&1 | label_lines "$rank"
}

# --- The rest run in the launcher.

prepare_ranks() {
  pipes=$(mktemp -d)
  trap 'rm -rf -- "$pipes"' EXIT
  mkfifo "$pipes/exits"
  exec {exits}<>"$pipes/exits"
  trap : PIPE
  trap 'signal_ranks TERM' TERM HUP
  trap 'signal_ranks USR1' USR1
  trap 'trap "signal_ranks KILL" INT; note "Stopping. Press Ctrl-C again to quit without saving."; signal_ranks TERM' INT
}

# start_rank RANK WORDS SHELL...: SHELL starts a bash that reads standard input. WORDS, quoted for it, go to `env`.
start_rank() {
  local rank=$1 words=$2 pipe
  shift 2
  mkfifo "$pipes/$rank"
  set -m # out of the reach of the terminal's Ctrl-C, which would end ssh
  (
    set +e
    trap : HUP INT TERM USR1
    for pipe in "${order_pipes[@]}"; do exec {pipe}>&-; done
    "$@" {exits}>&-
    echo " $rank $?" >&"$exits"
  ) <"$pipes/$rank" &
  set +m
  exec {pipe}>"$pipes/$rank"
  {
    declare -f label_lines obey_orders run_rank
    printf 'run_rank %d %q %s; exit\n' "$rank" "$PWD" "$words"
    [[ -z ${last_signal:-} ]] || echo "$last_signal"
  } 1>&"$pipe" 2>/dev/null || true # a shell that did not start reports its own failure
  order_pipes[rank]=$pipe
}

signal_ranks() {
  local pipe
  last_signal=$1
  for pipe in "${order_pipes[@]}"; do echo "$1" 1>&"$pipe" 2>/dev/null || true; done
}

# Returns the status of the first rank to fail, or 0.
wait_for_ranks() {
  local rank status pipe failure=0 waited=0
  while ((${#order_pipes[@]})); do
    # A time-out in the middle of a line would lose it, so only its first character is waited for.
    if read -r -t 1 -N 1 -u "$exits" _ || read -r -t 0 -u "$exits"; then
      read -r -u "$exits" rank status
      pipe=${order_pipes[rank]}
      unset 'order_pipes[rank]'
      exec {pipe}>&-
      if ((status && !failure)); then
        failure=$status
        note "Rank $rank exited with status $status."
      fi
    elif ((failure)); then
      waited=$((waited + 1))
      case $waited in
        # SIGUSR2 makes jaxgpt print its stacks.
        "$grace_seconds") note "Stopping ranks ${!order_pipes[*]}." && signal_ranks USR2 && signal_ranks TERM ;;
        $((2 * grace_seconds))) signal_ranks KILL ;;
        $((2 * grace_seconds + 30))) note "Ranks ${!order_pipes[*]} don't answer. Check their hosts." && break ;;
      esac
    fi
  done
  return "$failure"
}
