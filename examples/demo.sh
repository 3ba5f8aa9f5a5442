#!/bin/sh
# Starts a throwaway cluster, counts the primes below a million on it, and removes it again.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
export TORSION_HOME="$scratch/home"
trap 'torsion down --kill-jobs; cd /; rm -rf "$scratch"' EXIT
trap 'exit 130' HUP INT TERM

# `show` prints a command and runs it. It prints to a copy of stdout, so that $(show ...) captures
# only the command's own output.
exec 3>&1
show() {
    printf '\n$ %s\n' "$*" >&3
    "$@"
}

cp "$examples"/primes/*.pbs "$scratch"
cd "$scratch"
show torsion up --slots 4
# The state directory has its own copies of the commands, which work wherever Torsion is installed.
PATH="$TORSION_HOME/bin:$PATH"

# Submit an array with a hold, and a job that adds up its results. Then release the array.
array=$(show qsub -h count.pbs)
echo "$array"
total=$(show qsub -W "depend=afterokarray:$array" total.pbs)
echo "$total"
show qstat
show qrls "$array"

# Wait for the total, by submitting a job that depends on it and blocking until that job ends.
printf '\n$ echo true | qsub -z -N wait -W depend=afterok:%s,block=true\n' "$total"
echo true | qsub -z -N wait -W "depend=afterok:$total,block=true"
show qstat -t
show cat count.o0-9 total.txt
echo
