# Helm values for prometheus-adapter, which gives the autoscaler its metric.
rules:
  custom:
    - seriesQuery: tgi_queue_size{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
