# An autoscaling cluster on AWS. Set the region, its zone, ImageId to Ubuntu 24.04 there, and the
# two instance profiles, which docs/kubernetes.md shows how to make. With your AWS login:
#
#   pip install boto3
#   export RAY_AUTH_MODE=token; ray get-auth-token --generate > /dev/null
#   ray up cluster/aws.yaml
#   ray dashboard cluster/aws.yaml &
#   raydlio suite --address http://127.0.0.1:8265 --data-dir s3://BUCKET/test --startup-timeout 900
cluster_name: raydlio
max_workers: 64
upscaling_speed: 64  # A run needs all of its hosts at once.
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # One zone, so that every host is as near to the storage.
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # No rank runs here.
    node_config:
      InstanceType: m6i.xlarge
      # It starts the workers, which takes iam:PassRole on their role. Ray's default role lacks that.
      IamInstanceProfile: {Name: raydlio-head}
      ImageId: UBUNTU_24_04_AMI
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 50, VolumeType: gp3}
  client:
    min_workers: 0
    max_workers: 64
    resources: {CPU: 32}
    labels: {pool: clients}
    node_config:
      InstanceType: m6in.8xlarge
      IamInstanceProfile: {Name: raydlio-client}  # The ranks reach the bucket as this.
      ImageId: UBUNTU_24_04_AMI
      BlockDeviceMappings: *disk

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
  - ~/venv/bin/pip install boto3  # For the autoscaler.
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
