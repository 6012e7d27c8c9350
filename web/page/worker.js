// Runs lowbit off the page's thread, as the reference keeps a core busy.
import init, { Session } from "./lowbit_web.js";

// Holds the adapter to WebGPU's default limits, and to the one optional feature that CubeCL needs.
async function keepToDefaults() {
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) return;
  const { limits, features } = await adapter.requestDevice({ requiredFeatures: ["timestamp-query"] });
  Object.defineProperties(GPUAdapter.prototype, {
    limits: { get: () => limits },
    features: { get: () => features },
  });
}

// Browsers keep an adapter's model and driver to themselves, and tell only its family.
async function described(device) {
  const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
  const family = [adapter?.info.vendor, adapter?.info.architecture].join(" ").trim();
  return { ...device, model: device.model || family, driver: navigator.userAgent };
}

onmessage = async ({ data: { device, target, minimal, side, rows, only } }) => {
  const send = (kind) => (json) => postMessage({ kind, value: JSON.parse(json) });
  const fail = (error) => postMessage({ kind: "error", value: String(error?.message ?? error) });
  // A panic inside a future rejects none of the promises below.
  self.onerror = fail;
  self.onunhandledrejection = ({ reason }) => fail(reason);
  try {
    if (minimal) await keepToDefaults();
    await init();
    const session = await Session.open(device, target);
    const description = await described(JSON.parse(session.describe()));
    postMessage({ kind: "device", value: description });
    await session.compare(side, rows, send("row"));
    const report = JSON.parse(await session.conform(only, send("verdict")));
    postMessage({ kind: "report", value: { ...report, device: description } });
  } catch (error) {
    fail(error);
  }
};
