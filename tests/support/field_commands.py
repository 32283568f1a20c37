"""Command lines from public bug reports, after their first word."""

S3_ON_THREE_HOSTS = (
    "open training unet3d run object --accelerator-type b200 --num-accelerators 3 "
    "--params dataset.num_files_train=56000 --client-host-memory-in-gb 500 --data-dir data/unet3d "
    "--hosts h1,h2,h3 --num-client-hosts 3 --systemname lab --results-dir results --skip-validation"
)
UNEVEN_HOSTS = (
    "training run --hosts h1,h2,h3,h4,h5,h6 --model resnet50 --data-dir /mnt/data "
    "--params dataset.num_files_train=70000 dataset.num_subfolders_train=200 "
    "--client-host-memory-in-gb 256 --num-accelerators 200 --accelerator-type h100 "
    "--checkpoint-folder /mnt/ckpt --allow-run-as-root"
)
SEVEN_RANKS = (
    "training run --hosts 127.0.0.1 --model unet3d --accelerator-type a100 --num-accelerators 7 "
    "--client-host-memory-in-gb 256 --data-dir /mnt/data --oversubscribe --exec-type mpi "
    "--param dataset.num_files_train=10000 reader.odirect=True reader.read_threads=12"
)
DLIO = (
    "dlio workload=resnet50_h100 ++workload.dataset.num_files_train=70000 "
    "++hydra.run.dir=results/run1 --config-dir=configs/dlio"
)
