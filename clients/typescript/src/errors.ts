import { type ServiceError, status } from "@grpc/grpc-js";

/** A failed call. `code` is its gRPC status. */
export class GtaError extends Error {
  override name = "GtaError";

  constructor(
    readonly code: status,
    details: string,
  ) {
    super(`${status[code]}: ${details}`);
  }

  static from(error: ServiceError): GtaError {
    return new GtaError(error.code, error.details);
  }
}
