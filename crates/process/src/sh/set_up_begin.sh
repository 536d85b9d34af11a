# Begins try number $sf_try of one set-up. A try whose connection broke may start late, or may still be at work.
#   $sf_tries.N         a FIFO that try N and its children hold open
#   $sf_tries.N.barred  says that a later try has taken over
# Inputs: sf_work sf_state sf_tries sf_try

(umask 077; mkdir -p "$sf_state/run/scratch") && mkdir -p "$sf_work" ||
  sf_fail other "cannot make the workspace's folders"
mkfifo "$sf_tries.$sf_try" 2>/dev/null
exec 8<>"$sf_tries.$sf_try"
[ ! -e "$sf_tries.$sf_try.barred" ] || sf_fail transport "a later try has taken over"
