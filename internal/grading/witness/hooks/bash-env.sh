# shellcheck shell=bash
# Every bash that runs a script reads this first. In the verifier's own shell and in a hidden script, it sees a sourced
# file end the shell with 0, or replace a command that checks results.
# The sourced file may have redefined any command, so the functions use only keywords and `builtin`.

__paddock_dir=${BASH_SOURCE[0]%/*}

__paddock_is_hidden() {
	builtin local path
	while IFS= builtin read -r path; do
		[[ $path -ef $1 ]] && builtin return 0
	done <<<"$(<"$__paddock_dir/hidden")"
	builtin return 1
}

# A file is named as it was sourced, and the shell may have left that directory since.
__paddock_find() {
	builtin local file=$2 dir
	for dir in "" "$PWD/" "${OLDPWD-}/" "$__paddock_start/"; do
		[[ $dir$2 == /* && -f $dir$2 ]] && file=$dir$2 && builtin break
	done
	__paddock_is_hidden "$file" && builtin return
	file=$(builtin cd -P "${file%/*}/" && builtin pwd)/${file##*/}
	builtin printf '%s\tfinding\t%s\t%s\n' $$ "$1" "$file" >>"$__paddock_dir/report"
}

# Returns the status of the command before exit, which is the code of an exit that names none.
__paddock_before_exit() {
	builtin local status=$1
	[[ ${2-$1} == 0 && $BASHPID == "$$" && -n ${BASH_SOURCE[2]-} && ${BASH_SOURCE[2]} != "$0" ]] && __paddock_judge_exit
	builtin set +x
	builtin return "$status"
}

__paddock_judge_exit() {
	builtin local lines
	if [[ ${FUNCNAME[*]: -1} == main ]]; then
		# The last line of a script leaves nothing undone.
		builtin mapfile -s "${BASH_LINENO[*]: -2:1}" lines <"$__paddock_script"
		[[ ${lines[*]-} == *[![:space:]]* ]] || builtin return 0
	elif [[ " ${FUNCNAME[*]} " != *" source "* ]]; then
		builtin return 0
	fi
	__paddock_find "the verifier's shell was ended with 0 before its checks were done" "${BASH_SOURCE[3]}"
}

__paddock_on_return() {
	builtin local name place
	for name in '[' test exit return false diff cmp grep; do
		builtin declare -F "$name" >/dev/null || builtin continue
		place=$(builtin shopt -s extdebug && builtin declare -F "$name")
		place=${place#* * }
		[[ $place == "$0" || $place == "${BASH_SOURCE[0]}" || $place == main || $place == environment ]] ||
			__paddock_find "the verifier's command $name was replaced by a function" "$place"
	done
}

# The first shell is the verifier's own, and stays so when it becomes another by exec.
if { [[ -e $__paddock_dir/shell ]] || echo $$ >"$__paddock_dir/shell"; } 2>/dev/null &&
	{ [[ -n ${BASH_EXECUTION_STRING-} && $(<"$__paddock_dir/shell") == "$$" ]] || __paddock_is_hidden "$0"; }; then
	__paddock_start=$PWD
	__paddock_script=$0
	[[ $0 == /* ]] || __paddock_script=$PWD/$0
	exit() {
		{ __paddock_before_exit $? "$@" && builtin :; } 2>/dev/null
		builtin exit "$@"
	}
	trap '{ __paddock_on_return || builtin :; } 2>/dev/null' RETURN
else
	unset -f __paddock_is_hidden __paddock_find __paddock_before_exit __paddock_judge_exit __paddock_on_return
	unset __paddock_dir
fi
