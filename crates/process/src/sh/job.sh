# What the scripts that act on a started job share.
cd "$sf_job" 2>/dev/null || sf_fail not_found "there is no job named ${sf_job##*/}"
# `read` takes a byte at a time, so a job that ends meanwhile gives a mix of both states.
read -r sf_status <status
case $sf_status in r*) sf_status=running ;; esac
# This comes second, since a job that has ended has listed its helpers.
read -r sf_wrapper sf_job_token sf_helpers <owner

# Opening for writing first keeps a late reader from hanging in open.
sf_await_end() {
  exec 3<>alive 4<alive 3>&-
  read -r _ <&4 || :
}
