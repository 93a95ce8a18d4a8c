# promtool test rules alerts.test.yaml. Each case has a series that is just short of alerting, too.
rule_files: [alerts.yaml]

tests:
  - name: one server of two is enough
    interval: 1m
    input_series:
      - { series: 'up{job="shardline", instance="a"}', values: 0x30 }
      - { series: 'up{job="shardline", instance="b"}', values: 1x10 0x19 }
    alert_rule_test:
      - { eval_time: 15m, alertname: ShardlineDown }
      - eval_time: 17m
        alertname: ShardlineDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: No server answers. The last line of its log names the cause. }

  - name: a short restart pages nobody
    interval: 1m
    input_series:
      - { series: 'shardline_ready{instance="a"}', values: 1 0x9 }
      - { series: 'shardline_ready{instance="b"}', values: 1x3 0x6 }
    alert_rule_test:
      - eval_time: 7m
        alertname: ShardlineNotReady
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a is still restarting its shard, and its requests wait." }

  - name: three restarts are a pattern and two are not
    interval: 1m
    input_series:
      - { series: 'shardline_shard_restarts_total{instance="a"}', values: 0x20 1x4 2x4 3x9 }
      - { series: 'shardline_shard_restarts_total{instance="b"}', values: 0x20 1x4 2x14 }
    alert_rule_test:
      - eval_time: 35m
        alertname: ShardlineShardKeepsDying
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: a restarted its shard three times or more in 30 minutes. Its log says why. }

  - name: only the server's own failures count, and overload is told apart
    interval: 1m
    input_series:
      - { series: 'tgi_request_count{job="a"}', values: 0+1000x20 }
      - { series: 'tgi_request_failure{job="a", err="generation"}', values: 0+20x20 }
      - { series: 'tgi_request_failure{job="a", err="overloaded"}', values: 0+40x20 }
      - { series: 'tgi_request_count{job="b"}', values: 0+1000x20 }
      - { series: 'tgi_request_failure{job="b", err="generation"}', values: 0+5x20 }
      - { series: 'tgi_request_failure{job="b", err="validation"}', values: 0+200x20 }
      - { series: 'tgi_request_failure{job="b", err="dropped"}', values: 0+200x20 }
      - { series: 'tgi_request_failure{job="b", err="overloaded"}', values: 0+100x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: ShardlineRequestsFail
        exp_alerts:
          - exp_labels: { severity: critical, job: a }
            exp_annotations: { summary: 2% of requests fail through no fault of their clients. }
      - eval_time: 15m
        alertname: ShardlineOverloaded
        exp_alerts:
          - exp_labels: { severity: warning, job: b }
            exp_annotations: { summary: 10% of requests get a 429. Add replicas. }

  - name: a few preemptions are normal
    interval: 1m
    input_series:
      - { series: 'tgi_request_success{instance="a"}', values: 0+100x20 }
      - { series: 'shardline_preemptions_total{instance="a"}', values: 0+20x20 }
      - { series: 'tgi_request_success{instance="b"}', values: 0+100x20 }
      - { series: 'shardline_preemptions_total{instance="b"}', values: 0+5x20 }
    alert_rule_test:
      - eval_time: 20m
        alertname: ShardlineCacheTooSmall
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a keeps recomputing requests. Add memory, or lower --max-batch-size." }

  - name: a slow tenth alerts and a slow fiftieth does not
    interval: 1m
    input_series:
      - { series: 'shardline_time_to_first_token_seconds_bucket{job="a", le="4"}', values: 0+90x20 }
      - { series: 'shardline_time_to_first_token_seconds_bucket{job="a", le="8"}', values: 0+100x20 }
      - { series: 'shardline_time_to_first_token_seconds_bucket{job="a", le="+Inf"}', values: 0+100x20 }
      - { series: 'shardline_time_to_first_token_seconds_bucket{job="b", le="4"}', values: 0+98x20 }
      - { series: 'shardline_time_to_first_token_seconds_bucket{job="b", le="8"}', values: 0+100x20 }
      - { series: 'shardline_time_to_first_token_seconds_bucket{job="b", le="+Inf"}', values: 0+100x20 }
      - { series: 'shardline_time_between_tokens_seconds_bucket{job="a", le="0.4"}', values: 0+98x20 }
      - { series: 'shardline_time_between_tokens_seconds_bucket{job="a", le="0.8"}', values: 0+100x20 }
      - { series: 'shardline_time_between_tokens_seconds_bucket{job="a", le="+Inf"}', values: 0+100x20 }
      - { series: 'shardline_time_between_tokens_seconds_bucket{job="b", le="0.4"}', values: 0+90x20 }
      - { series: 'shardline_time_between_tokens_seconds_bucket{job="b", le="0.8"}', values: 0+100x20 }
      - { series: 'shardline_time_between_tokens_seconds_bucket{job="b", le="+Inf"}', values: 0+100x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: ShardlineSlowFirstToken
        exp_alerts:
          - exp_labels: { severity: warning, job: a }
            exp_annotations: { summary: One request in twenty waits over 5 s for its first token. Add replicas. }
      - eval_time: 15m
        alertname: ShardlineSlowStreams
        exp_alerts:
          - exp_labels: { severity: warning, job: b }
            exp_annotations:
              summary: One token in twenty takes over 0.5 s. Lower --max-batch-prefill-tokens, or add replicas.
