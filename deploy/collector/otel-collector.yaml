# An OpenTelemetry Collector (contrib) that sends to spanwarden beside your existing backend.
# spanwarden gets pipelines of its own, with no sampler, filter or redaction in them: a span or an
# argument that is left out looks like a step that never ran, or makes a verdict unknown.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 127.0.0.1:4317
      http:
        endpoint: 127.0.0.1:4318

processors:
  # Near its limit, the receivers return a retryable error. Give the process a quarter more.
  memory_limiter:
    check_interval: 1s
    limit_mib: 1024

extensions:
  # Mount a persistent volume here, with room for the queues of both pipelines.
  file_storage/spanwarden:
    directory: /var/lib/otelcol/spanwarden
    create_directory: true

exporters:
  otlp_grpc/existing:
    endpoint: ${env:EXISTING_BACKEND}

  # Not gRPC: after an outage it waits up to 120 s to reconnect, whatever `max_interval` is.
  # Older Collectors call this exporter `otlphttp`.
  otlp_http/spanwarden:
    # Such as http://spanwarden:4318, or https:// once the daemon has `tls`.
    endpoint: ${env:SPANWARDEN_ENDPOINT}
    # The daemon rejects snappy, and zstd over gRPC, with a status that is not retried.
    compression: gzip
    headers:
      authorization: Bearer ${env:SPANWARDEN_INTAKE_TOKEN}
    timeout: 10s
    retry_on_failure:
      # The maximum backoff must stay well below the daemon's `settle`, or after an outage a
      # refund could be evaluated before the preceding read is resent.
      initial_interval: 1s
      max_interval: 5s
      # No time limit: only the size of the queue bounds an outage.
      max_elapsed_time: 0s
    sending_queue:
      sizer: bytes
      # 8 GiB for each pipeline, on disk.
      queue_size: 8589934592
      storage: file_storage/spanwarden
      batch:
        sizer: bytes
        flush_timeout: 200ms
        min_size: 1048576
        # 24 MiB: above what the receivers accept, and below the limit of the destination.
        max_size: 25165824

service:
  extensions: [file_storage/spanwarden]
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/existing]
    traces/spanwarden:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/spanwarden]
    # Some instrumentations send messages as log events.
    logs/spanwarden:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_http/spanwarden]
