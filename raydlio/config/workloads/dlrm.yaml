# Recommendation: tiny parquet rows in huge batches, and steps of under a millisecond.
accelerators:
  b200:
    source: 0b42eb505324d197f48ea1900e2976c32ffa43ef
    workload:
      reader.batch_size: 16_384
      train.computation_time: 0.000375
  mi355:
    source: c25079c2400ca62c360cbf1e970295d0e2250029
    workload:
      reader.batch_size: 18_432
      train.computation_time: 0.0005625
workload:
  model: {name: dlrm}
  reader: {data_loader: pytorch, read_threads: 4, file_shuffle: seed}
  metric: {au: 0.70}
  dataset:
    data_folder: data/dlrm
    format: parquet
    num_files_train: 1_024
    num_samples_per_file: 4_718_592
    record_length_bytes: 761
    parquet:
      row_group_size: 6_144
      # The source marks most columns `read: false`. DLIO reads them all, and so does this preset.
      columns:
        - {name: feature_000, dtype: float16}
        - {name: feature_001, dtype: float16}
        - {name: feature_002, dtype: float64}
        - {name: feature_003, dtype: float64}
        - {name: feature_004, dtype: float32}
        - {name: feature_005, dtype: float16}
        - {name: feature_006, dtype: float32}
        - {name: feature_007, dtype: int8}
        - {name: feature_008, dtype: float16}
        - {name: feature_009, dtype: int8}
        - {name: feature_010, dtype: float32}
        - {name: feature_011, dtype: float32}
        - {name: feature_012, dtype: float64}
        - {name: feature_013, dtype: float32}
        - {name: feature_014, dtype: int8}
        - {name: feature_015, dtype: float16}
        - {name: feature_016, dtype: float32}
        - {name: feature_017, dtype: float32}
        - {name: feature_018, dtype: float32}
        - {name: feature_019, dtype: float16}
        - {name: feature_020, dtype: float64}
        - {name: feature_021, dtype: float64}
        - {name: feature_022, dtype: float64}
        - {name: feature_023, dtype: float64}
        - {name: feature_024, dtype: float16}
        - {name: feature_025, dtype: float32}
        - {name: feature_026, dtype: float32}
        - {name: feature_027, dtype: float16}
        - {name: feature_028, dtype: float16}
        - {name: feature_029, dtype: float32}
        - {name: feature_030, dtype: float64}
        - {name: feature_031, dtype: float32}
        - {name: feature_032, dtype: float64}
        - {name: feature_033, dtype: float32}
        - {name: feature_034, dtype: float16}
        - {name: feature_035, dtype: float16}
        - {name: feature_036, dtype: float64}
        - {name: feature_037, dtype: int8}
        - {name: feature_038, dtype: int8}
        - {name: feature_039, dtype: int8}
        - {name: feature_040, dtype: float16}
        - {name: feature_041, dtype: float32}
        - {name: feature_042, dtype: float16}
        - {name: feature_043, dtype: float32}
        - {name: feature_044, dtype: float64}
        - {name: feature_045, dtype: int8}
        - {name: feature_046, dtype: float64}
        - {name: feature_047, dtype: float64}
        - {name: feature_048, dtype: float64}
        - {name: feature_049, dtype: float32}
        - {name: feature_050, dtype: float32}
        - {name: feature_051, dtype: int8}
        - {name: feature_052, dtype: int8}
        - {name: feature_053, dtype: float32}
        - {name: feature_054, dtype: float32}
        - {name: feature_055, dtype: float32}
        - {name: feature_056, dtype: int8}
        - {name: feature_057, dtype: float32}
        - {name: feature_058, dtype: float16}
        - {name: feature_059, dtype: float32}
        - {name: feature_060, dtype: float64}
        - {name: feature_061, dtype: float16}
        - {name: feature_062, dtype: float64}
        - {name: feature_063, dtype: int8}
        - {name: feature_064, dtype: float32}
        - {name: feature_065, dtype: float16}
        - {name: feature_066, dtype: int8}
        - {name: feature_067, dtype: float32}
        - {name: feature_068, dtype: float16}
        - {name: feature_069, dtype: float32}
        - {name: feature_070, dtype: float16}
        - {name: feature_071, dtype: float32}
        - {name: feature_072, dtype: float16}
        - {name: feature_073, dtype: float32}
        - {name: feature_074, dtype: float32}
        - {name: feature_075, dtype: float64}
        - {name: feature_076, dtype: float16}
        - {name: feature_077, dtype: int8}
        - {name: feature_078, dtype: float32}
        - {name: feature_079, dtype: float64}
        - {name: feature_080, dtype: int8}
        - {name: feature_081, dtype: int8}
        - {name: feature_082, dtype: float32}
        - {name: feature_083, dtype: float32}
        - {name: feature_084, dtype: float16}
        - {name: feature_085, dtype: int8}
        - {name: feature_086, dtype: float16}
        - {name: feature_087, dtype: int8}
        - {name: feature_088, dtype: float32}
        - {name: feature_089, dtype: int8}
        - {name: feature_090, dtype: float32}
        - {name: feature_091, dtype: float32}
        - {name: feature_092, dtype: float16}
        - {name: feature_093, dtype: float32}
        - {name: feature_094, dtype: float64}
        - {name: feature_095, dtype: float64}
        - {name: feature_096, dtype: float32}
        - {name: feature_097, dtype: float16}
        - {name: feature_098, dtype: int8}
        - {name: feature_099, dtype: float16}
        - {name: feature_100, dtype: float16}
        - {name: feature_101, dtype: float64}
        - {name: feature_102, dtype: float16}
        - {name: feature_103, dtype: float32}
        - {name: feature_104, dtype: float64}
        - {name: feature_105, dtype: float16}
        - {name: feature_106, dtype: float16}
        - {name: feature_107, dtype: float32}
        - {name: feature_108, dtype: float64}
        - {name: feature_109, dtype: float32}
        - {name: feature_110, dtype: float64}
        - {name: feature_111, dtype: float64}
        - {name: feature_112, dtype: int8}
        - {name: feature_113, dtype: float16}
        - {name: feature_114, dtype: float16}
        - {name: feature_115, dtype: int8}
        - {name: feature_116, dtype: int8}
        - {name: feature_117, dtype: float64}
        - {name: feature_118, dtype: float32}
        - {name: feature_119, dtype: int8}
        - {name: feature_120, dtype: float16}
        - {name: feature_121, dtype: float16}
        - {name: feature_122, dtype: int8}
        - {name: feature_123, dtype: int8}
        - {name: feature_124, dtype: int8}
        - {name: feature_125, dtype: float16}
        - {name: feature_126, dtype: int8}
        - {name: feature_127, dtype: int8}
        - {name: feature_128, dtype: float32}
        - {name: feature_129, dtype: int8}
        - {name: feature_130, dtype: float16}
        - {name: feature_131, dtype: float32}
        - {name: feature_132, dtype: float64}
        - {name: feature_133, dtype: float16}
        - {name: feature_134, dtype: float16}
        - {name: feature_135, dtype: float64}
        - {name: feature_136, dtype: float16}
        - {name: feature_137, dtype: float32}
        - {name: feature_138, dtype: float64}
        - {name: feature_139, dtype: float64}
        - {name: feature_140, dtype: float16}
        - {name: feature_141, dtype: float32}
        - {name: feature_142, dtype: int8}
        - {name: feature_143, dtype: int8}
        - {name: feature_144, dtype: float64}
        - {name: feature_145, dtype: float32}
        - {name: feature_146, dtype: float64}
        - {name: feature_147, dtype: float32}
        - {name: feature_148, dtype: float64}
        - {name: feature_149, dtype: float64}
        - {name: feature_150, dtype: int8}
        - {name: feature_151, dtype: int8}
        - {name: feature_152, dtype: int8}
        - {name: feature_153, dtype: float64}
        - {name: feature_154, dtype: float64}
        - {name: feature_155, dtype: float32}
        - {name: feature_156, dtype: float32}
        - {name: feature_157, dtype: int8}
        - {name: feature_158, dtype: float32}
        - {name: feature_159, dtype: float16}
        - {name: feature_160, dtype: float32}
        - {name: feature_161, dtype: float16}
        - {name: feature_162, dtype: float32}
        - {name: feature_163, dtype: float16}
        - {name: feature_164, dtype: float64}
        - {name: feature_165, dtype: float16}
        - {name: feature_166, dtype: float64}
        - {name: feature_167, dtype: float16}
        - {name: feature_168, dtype: float32}
        - {name: feature_169, dtype: int8}
        - {name: feature_170, dtype: float64}
        - {name: feature_171, dtype: float16}
        - {name: feature_172, dtype: int8}
        - {name: feature_173, dtype: float64}
        - {name: feature_174, dtype: int8}
        - {name: feature_175, dtype: int8}
        - {name: feature_176, dtype: int8}
        - {name: feature_177, dtype: int8}
        - {name: feature_178, dtype: float16}
        - {name: feature_179, dtype: float16}
        - {name: feature_180, dtype: int8}
        - {name: feature_181, dtype: float64}
        - {name: feature_182, dtype: float64}
        - {name: feature_183, dtype: float64}
        - {name: feature_184, dtype: float16}
        - {name: feature_185, dtype: float64}
        - {name: feature_186, dtype: int8}
        - {name: feature_187, dtype: int8}
        - {name: feature_188, dtype: float16}
        - {name: feature_189, dtype: float32}
        - {name: feature_190, dtype: float64}
        - {name: feature_191, dtype: int8}
        - {name: feature_192, dtype: float64}
        - {name: feature_193, dtype: float32}
        - {name: feature_194, dtype: float64}
        - {name: feature_195, dtype: float32}
        - {name: feature_196, dtype: float32}
        - {name: feature_197, dtype: float64}
        - {name: feature_198, dtype: float64}
        - {name: feature_199, dtype: float16}
