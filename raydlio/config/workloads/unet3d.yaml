# 3D medical image segmentation: very large files, each read whole.
workload:
  model: {name: unet3d, type: cnn, model_size_bytes: 499_153_191}
  dataset:
    data_folder: data/unet3d
    format: npz
    num_files_train: 168
    num_samples_per_file: 1
    record_length_bytes: 146_600_628
    record_length_bytes_stdev: 68_341_808
  reader:
    data_loader: pytorch
    batch_size: 7
    read_threads: 4
    file_shuffle: seed
    sample_shuffle: seed
  train: {epochs: 5}
  # The schedule applies once workflow.checkpoint is turned on.
  checkpoint:
    checkpoint_folder: checkpoints/unet3d
    checkpoint_after_epoch: 5
    epochs_between_checkpoints: 2
  metric: {au: 0.90}
accelerators:
  a100:
    source: caa90c9c7d6a543de815222fff834a846823f922
    workload:
      train.computation_time: 0.636
  h100:
    source: caa90c9c7d6a543de815222fff834a846823f922
    workload:
      train.computation_time: 0.323
  b200:
    source: 0d75b41708cf30b991186aa58c53890cb3b7956e
    workload:
      dataset.num_files_train: 7_200
      train.computation_time: 0.162
