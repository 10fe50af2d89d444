# Prometheus alert rules for specserve. See docs/operations.md.
groups:
  - name: specserve
    rules:
      - alert: SpecserveFailing
        expr: sum by (model) (rate(specserve_requests_total{outcome="server_error"}[5m])) > 0
        annotations:
          summary: "Requests to {{ $labels.model }} are failing. See the server's log."
      - alert: SpecserveOverloaded
        expr: sum by (model) (rate(specserve_requests_total{outcome="overloaded"}[5m])) > 0
        for: 10m
        annotations:
          summary: "The queue of {{ $labels.model }} is full. Add replicas."
      - alert: SpecserveDraftFailing
        expr: sum by (model) (increase(specserve_draft_fallbacks_total[10m])) > 0
        annotations:
          summary: "The draft of {{ $labels.model }} is failing, so requests finish on the target alone."
      - alert: SpecserveDraftsRejected
        expr: >
          sum by (model) (rate(specserve_accepted_tokens_total[30m]))
          / sum by (model) (rate(specserve_draft_tokens_total[30m])) < 0.2
        annotations:
          summary: "{{ $labels.model }} keeps under a fifth of the tokens that are proposed. Run specserve tune."
      - alert: SpecserveSlowToStart
        expr: histogram_quantile(0.95, sum by (model, le) (rate(specserve_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} wait more than 5 s for their first token."
      - alert: SpecserveKvCacheFull
        expr: >
          sum by (model, instance, role) (specserve_kv_cache_used_tokens{state="running"})
          / sum by (model, instance, role) (specserve_kv_cache_capacity_tokens) > 0.9
        for: 10m
        annotations:
          summary: "Running requests fill the {{ $labels.role }}'s KV cache of {{ $labels.model }} on {{ $labels.instance }}."
