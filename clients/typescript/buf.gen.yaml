version: v2
clean: true
inputs:
  - directory: ../../proto
plugins:
  - local: protoc-gen-ts_proto
    out: src/generated
    opt:
      - outputServices=grpc-js
      - outputJsonMethods=false
      - forceLong=bigint
      - importSuffix=.js
      - env=node
