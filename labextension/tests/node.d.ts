// The parts of node that the tests use. @types/node would also declare node's globals for src/, which runs in a browser.
declare module "node:test" {
  export function test(name: string, body: () => void | Promise<void>): void;
}

declare module "node:assert/strict" {
  export function equal<T>(actual: T, expected: NoInfer<T>): void;
  export function deepEqual(actual: unknown, expected: unknown): void;
  export function throws(body: () => unknown, expected: { message: string }): void;
  export function rejects(promise: Promise<unknown>, expected: { message: string }): Promise<void>;
}
