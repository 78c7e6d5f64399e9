# Alert rules for pagefit daemon, scraped as the job "pagefit".
groups:
  - name: pagefit
    rules:
      - alert: PagefitDown
        expr: up{job="pagefit"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: pagefit is down or stuck. Services keep their huge pages, and get no more.
      - alert: PagefitConfigRefused
        expr: pagefit_config_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The last reload was refused, and a restart would fail. Run pagefit daemon --check.
      - alert: PagefitOverBudget
        expr: >
          pagefit_huge_bytes > pagefit_huge_budget_bytes
          or pagefit_added_bytes > pagefit_added_budget_bytes
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A budget was lowered, and the kernel cannot give back enough. Restart the services.
      - alert: PagefitCannotSave
        expr: pagefit_save_failing == 1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Plans cannot be saved. Check the disk of /var/lib/pagefit.
      - alert: PagefitCannotReadPods
        expr: pagefit_kubernetes_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The API server cannot be read, so changes to annotations are missed.
      - alert: PagefitBudgetTooSmall
        expr: >
          sum without (name, mode) (pagefit_service_unmet_gain_cores{mode="tune"}) > 0.25
          and pagefit_huge_bytes > 0.9 * pagefit_huge_budget_bytes
        for: 1h
        labels: {severity: info}
        annotations:
          summary: A larger huge_budget should save a quarter of a core or more.
      - alert: PagefitObstructed
        expr: pagefit_service_obstructed > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.name }} cannot be tuned. The daemon's log says why."
