# Inputs: sf_reports sf_reports_seen

# Prints each report that the client has not seen, as a line that starts with `+`.
sf_print_reports() (
  sf_number=$((sf_reports_seen + 1))
  while [ -f "$sf_reports/$sf_number" ]; do
    printf +
    head -c 600000 "$sf_reports/$sf_number" | tr -d '\n'
    echo || exit
    sf_number=$((sf_number + 1))
  done
)
