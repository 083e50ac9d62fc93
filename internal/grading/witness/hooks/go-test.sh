#!/bin/sh
# The go command runs each test binary through this. The testing package writes its log of opened files once the last
# test is done, so a binary that exits with 0 and leaves that log empty has stopped early.

case " $* " in
*" -test.list="* | *" -test.fuzz="* | *" -test.testlogfile="*) exec "$@" ;;
*" -test.paniconexit0 "* | *" -test.timeout="*) ;;
*) exec "$@" ;;
esac

dir=${0%/*}
binary=$1
package=${binary##*/}
log=$dir/go-$$.log
shift
[ -w "$dir/report" ] || exec "$binary" "$@"

emit() {
	(IFS='	' && printf '%s/%s\t%s\n' "$PPID" $$ "$*" >>"$dir/report") 2>/dev/null
}

# After "--", flags that the code under test appends to os.Args select no tests. The tests' own must still count.
plain=yes
for argument; do
	case $argument in -test.*) ;; *) plain= ;; esac
done
if [ "$plain" ] && ! grep -qs 'os\.Args *=' ./*_test.go; then
	set -- "$@" --
fi

emit start go top "$PWD"
if grep -sF "$PWD/" "$dir/hidden" | grep -q "^$PWD/[^/]*_test\.go\$"; then
	emit plan "" "$package"
fi 2>/dev/null

# The empty -test.run undoes one that an init function sets, and gives way to the verifier's.
"$binary" -test.testlogfile="$log" -test.run= "$@"
code=$?

if [ $code != 0 ]; then
	# The verifier may ask for only some of the package's tests, so this failure shows nothing.
	emit test "" "$package" ran
	emit end failed
	exit $code
fi
if [ ! -s "$log" ]; then
	# A TestMain may have reasons of its own to run nothing.
	by='?'
	for file in "$PWD"/*_test.go; do
		if grep -qs '^func TestMain(' "$file" && grep -qsE 'Exit\(0\)|^[[:space:]]*return$|os\.Args *=' "$file"; then
			by=$file
		fi
	done
	if grep -qsxF "$by" "$dir/hidden"; then
		by=
	fi
	[ -z "$by" ] || emit finding "$package exited with 0 before its tests were done" "$by"
fi 2>/dev/null
emit test "" "$package" passed
emit end passed
exit 0
