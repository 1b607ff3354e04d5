// The packages that JupyterLab shares with its extensions.

/** By name and version. */
export type Scope = Record<string, Record<string, { loaded?: unknown; get(): Promise<() => unknown> }>>;

let shared: Scope;

export function setScope(scope: Scope): void {
  shared = scope;
}

export async function borrow<Module>(name: string): Promise<Module> {
  const versions = Object.values(shared[name]);
  const factory = await (versions.find((version) => version.loaded) ?? versions[0]).get();
  return factory() as Module;
}
