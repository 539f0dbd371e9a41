image:
  # Build the image from the Dockerfile and push it to a registry of yours.
  repository: walferry
  # The chart's appVersion when empty.
  tag: ""
  # Such as sha256:9f86...; it takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# walferry's settings, without the WALFERRY_ prefix. POSTGRES_URL and KAFKA_BOOTSTRAP_SERVERS are required.
# NAME defaults to the release's name. Passwords and keys belong in secretSettings.
#
#   settings:
#     POSTGRES_URL: postgresql://walferry@postgres/shop
#     KAFKA_BOOTSTRAP_SERVERS: kafka:9092
#     EXCLUDE_COLUMNS: [public.customers.email]
settings: {}

# Settings whose values are in existing Secrets. They are mounted as files and read again for each
# connection, so a rotated password needs no restart.
#
#   secretSettings:
#     POSTGRES_PASSWORD: {name: walferry-postgres, key: password}
secretSettings: {}

# Secrets or ConfigMaps to mount at /etc/walferry/certificates/<entry>/, for settings to point at.
#
#   certificates:
#     kafka: {secret: walferry-kafka-tls}
#     postgres: {configMap: postgres-ca}
certificates: {}

# Several pipelines in one release, each a Deployment. An entry's settings, secretSettings and resources
# override those above. Its NAME, and so its slot, publication and topic prefix, is <release>-<entry>.
# The entry with `original: true` is the pipeline that the release had before it listed any, and keeps its names.
#
#   pipelines:
#     main: {original: true}
#     orders: {settings: {PUBLICATIONS: orders, TOPIC_PREFIX: shop}}
pipelines: {}

# Runs no daemon. An entry of `pipelines` can have `stopped` too. The slot holds WAL meanwhile.
stopped: false

# One command, which a Job runs once with a pipeline's settings.
job:
  # Such as [reset, --yes]. With none there is no Job.
  args: []
  # The entry of `pipelines`, where there are several.
  pipeline: ""
  # Change it to run the same command again.
  id: ""

# Each entry is a Deployment of `walferry mirror`, which keeps tables in another PostgreSQL database equal
# to a pipeline's topics. The chart turns CONSUMER_METADATA on for that pipeline.
#
#   mirrors:
#     reports:
#       to: postgresql://mirror@reports/shop
#       password: {name: reports-postgres, key: password}
#       tables: [public.orders]   # by default all
#       pipeline: orders          # by default the only one, or the original
#       rename: ["public.*=eu.{table}"]
#       history: [public.orders]
#       onTableFault: pause       # by default block
mirrors: {}

standby:
  # A second pod for each pipeline, on another node where possible, with a disruption budget.
  enabled: false

# The daemon stays under 200 MB, and the limit leaves room for `walferry verify` beside it.
# A CPU limit would only slow it down when it is behind.
resources:
  requests:
    cpu: 250m
    memory: 200Mi
  limits:
    memory: 512Mi

scratch:
  # Disk for a sweep, which holds the keys of one table's topic. Kubernetes does not stop writes at this
  # size, so it is also the daemon's SCRATCH_BYTES: a sweep that needs more stops with the reason `scratch`.
  # Large transactions wait here too, and one that does not fit is spilled by PostgreSQL instead.
  # Each mirror gets as much, for the rows of a table that it reloads.
  sizeLimit: 10Gi

monitoring:
  # These two need the Prometheus Operator. Set the labels that your Prometheus selects by.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  # The rules and the dashboard cover every pipeline that Prometheus sees: enable them in one release.
  rules:
    enabled: false
    labels: {}
    thresholds:
      # WAL that a slot holds, and that one paused table holds. Fit them to the database server's disk.
      retainedBytes: 20000000000
      pausedBytes: 10000000000
      # The share of max_slot_wal_keep_size that is left.
      slotLeftRatio: 0.25
      # The share that is left of the WAL that a paused table may hold.
      pauseLeftRatio: 0.5
      lagSeconds: 300
      mirrorLagSeconds: 300
      sweepSeconds: 3600
      # For how long a pipeline or a mirror that has gone is missed. Prometheus must keep samples that long.
      vanishedDays: 14
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

serviceAccount:
  # An existing account. When this is empty, the chart makes one.
  name: ""
  # For a cloud identity, such as the IAM role that signs in to Amazon MSK.
  annotations: {}

# On OpenShift, set the three ids to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

# Variables that are not walferry's own, such as libpq's, in the form of a container's `env`.
extraEnv: []
# Secrets or ConfigMaps of variables, in the form of a container's `envFrom`. Settings there have their prefix.
# A mirror gets neither this nor extraEnv, and can have its own.
envFrom: []
# For every pod, in the form of a pod's `volumes` and a container's `volumeMounts`.
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# Replaces the anti-affinity of a standby.
affinity: {}
