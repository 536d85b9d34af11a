# Runs beside a job. A sprite sleeps after 30 s with no client, unless a task holds it awake. The
# task expires by itself, in case this is killed.
# Inputs: sf_token
sf_task() {
  curl -fsS -m 10 --retry 2 -o /dev/null --unix-socket /.sprite/api.sock -X "$@" "http://sprite/v1/tasks/sandfan-$sf_token" </dev/null
}

sf_has_warned=
while :; do
  # This tells relay.pl that the sprite is in use.
  touch /var/tmp/sandfan-active
  if ! sf_why=$(sf_task PUT -H 'Content-Type: application/json' -d '{"expire":"5m"}' 2>&1) && [ -z "$sf_has_warned" ]; then
    printf 'sandfan: cannot keep the sprite awake, so this job may pause while nobody follows it: %s\n' "$sf_why" >>err
    sf_has_warned=1
  fi
  # Waits for a minute, or until the job ends.
  bash -c 'read -r -t 60; [ $? -gt 128 ]' || break
done
sf_task DELETE
