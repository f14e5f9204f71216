# Runs a compiler's command line, and explains the one failure that compilers do not.
{ messages=$("$@" 2>&1 >&3); status=$?; } 3>&1
[ -z "$messages" ] || printf '%s\n' "$messages" >&2

# A driver outlives the process that was killed, and reports it in its own words. ccache has none.
case "$status $messages" in
  0*) ;;
  137* | "255 " | *[Kk]illed* | *"signal 9"*)
    echo "error: a compiler was killed, most likely because memory ran out." \
      "Set MAX_JOBS=1, or another low number, to run fewer compilers at once." >&2
    ;;
esac
exit $status
