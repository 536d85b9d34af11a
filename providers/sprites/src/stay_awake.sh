# Runs beside a job. A sprite sleeps after 30 s with no client, unless a task holds it awake. The
# task expires by itself, in case this is killed.
sf_task() {
  curl -sS -m 10 --unix-socket /.sprite/api.sock -X "$@" "http://sprite/v1/tasks/sandfan-$sf_token" </dev/null
}
while sf_task PUT -H 'Content-Type: application/json' -d '{"expire":"5m"}'; bash -c 'read -r -t 60; [ $? -gt 128 ]'; do :; done
sf_task DELETE
