format: jb-book
root: book/intro
parts:
  - caption: Draft
    chapters:
      - file: book/01_why_decoding_is_slow
      - file: book/02_exact_guessing
      - file: book/03_collisions
      - file: book/04_parallel_drafting
      - file: book/05_training
      - file: book/06_markov_head
      - file: book/07_autoregressive
  - caption: Schedule
    chapters:
      - file: book/08_confidence
      - file: book/09_scheduling
      - file: book/10_lossless_scheduling
      - file: book/11_serving
      - file: book/12_open_questions
  - caption: Explore
    chapters:
      - file: book/13_improving
      - file: book/playground
      - file: book/reference/extending
  - caption: Teach
    chapters:
      - file: book/reference/teaching
      - file: book/reference/coursework
      - file: book/reference/notation
      - file: book/reference/references
  - caption: Reference
    chapters:
      - file: book/reference/library
      - file: book/reference/targets
      - file: book/reference/prompts
      - file: book/reference/commands
      - file: book/reference/gpu
      - file: book/reference/kernels
      - file: book/reference/sharing
      - file: book/reference/files
      - file: book/reference/results
      - file: book/reference/api
      - file: book/reference/contributing
