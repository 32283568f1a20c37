# An autoscaling cluster on Google Cloud. Set PROJECT in both places, the region and its zone, and
# make the workers' service account as docs/kubernetes.md shows. With your Google login:
#
#   pip install google-api-python-client cryptography
#   export RAY_AUTH_MODE=token; ray get-auth-token --generate > /dev/null
#   ray up cluster/gcp.yaml
#   ray dashboard cluster/gcp.yaml &
#   raydlio suite --address http://127.0.0.1:8265 --data-dir gs://BUCKET/test --startup-timeout 900
cluster_name: raydlio
max_workers: 64
upscaling_speed: 64  # A run needs all of its hosts at once.
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: PROJECT
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # No rank runs here.
    node_config:
      machineType: n2-standard-4
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 50
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
  client:
    min_workers: 0
    max_workers: 64
    resources: {CPU: 32}
    labels: {pool: clients}
    node_config:
      machineType: n2-standard-32
      serviceAccounts:  # The ranks reach the bucket as this. Ray gives one to the head alone.
        - email: raydlio-client@PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 50
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64

# The token is a file, so it is on no command line.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token

# Each command runs in a shell of its own, which reads ~/.bashrc.
setup_commands:
  - chmod 600 ~/.ray/auth_token
  - >-
    cloud-init status --wait;
    sudo apt-get -o DPkg::Lock::Timeout=300 update
    && sudo apt-get -o DPkg::Lock::Timeout=300 install --yes python3-venv
  - python3 -m venv ~/venv
  - ~/venv/bin/pip install "ray[default]==2.61.0"
  - >-
    grep -q RAY_AUTH_MODE ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH
    RAY_AUTH_MODE=token RAY_worker_niceness=0 RAY_JOB_STOP_WAIT_TIME_S=30' >> ~/.bashrc
  # For a filesystem, mount the storage under test here.
head_setup_commands:
  - ~/venv/bin/pip install google-api-python-client cryptography  # For the autoscaler.
worker_setup_commands: []

# Ray is left running if it is, so after a change to this file, take the cluster down first.
head_start_ray_commands:
  - >-
    pgrep -x raylet > /dev/null || { ulimit -n 65536;
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml; }
worker_start_ray_commands:
  - >-
    pgrep -x raylet > /dev/null || { ulimit -n 65536;
    ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=268435456; }
