#!/bin/sh
# Starts a throwaway cluster, counts the primes up to a million on it, and removes it again.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)
scratch=$(mktemp -d)
export TORSION_HOME="$scratch/home"
trap 'torsion down --kill-jobs; cd /; rm -rf "$scratch"' EXIT
trap 'exit 130' HUP INT TERM

# `show` prints a command and runs it.
show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

cp "$examples"/primes/* "$scratch"
cd "$scratch"
show torsion up --slots 4
# The state directory has its own copies of the commands, which work wherever Torsion is installed.
PATH="$TORSION_HOME/bin:$PATH"

# The sweep has a row for each block of 100,000 numbers. Its last two rows are going to fail.
awk 'BEGIN { print "first,last"; for (n = 0; n < 10; n++) print n * 100000 + 1 "," (n + 1) * 100000 }' > blocks.csv
show head -n 4 blocks.csv
show ./list-small 910
show torsion run --csv blocks.csv -- ./count {first} {last}
show torsion run --after count -- ./total
show torsion wait count total || true

# Find the failures, fix their cause, and run only them again, with the job that waited for them.
show torsion why count
show ./list-small 1010
show torsion rerun count --failed --with-dependants --wait
show torsion logs total
echo
