# Scrapes examples/shop on this machine, quickly enough for the walk-through in docs/guides/operating/runbook.md.
global:
  scrape_interval: 2s
  evaluation_interval: 2s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: shop
    static_configs:
      - targets: ["127.0.0.1:8400"]
