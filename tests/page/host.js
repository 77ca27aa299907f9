// A host of MCP Apps, on the official bridge. `callTool` is the test's real MCP client.

import { AppBridge, PostMessageTransport } from "@modelcontextprotocol/ext-apps/app-bridge";

// What the specification lets a host assume of an app that declares no domains.
const POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:";

let viewState = null;

window.showApp = async (html, input, result) => {
  const frame = document.createElement("iframe");
  frame.sandbox = "allow-scripts";
  frame.style = "width: 100%; border: 0";
  document.body.replaceChildren(frame);
  const capabilities = { serverTools: {}, openLinks: {}, viewState: { maxBytes: 4096 } };
  const hostContext = { theme: "dark", containerDimensions: { maxHeight: 600 }, viewState };
  const bridge = new AppBridge(null, { name: "test", version: "1" }, capabilities, { hostContext });
  bridge.oncalltool = ({ name, arguments: given }) => window.callTool(name, given);
  bridge.onsizechange = ({ height }) => frame.setAttribute("height", height);
  bridge.onopenlink = async ({ url }) => {
    window.opened = url;
    return {};
  };
  bridge.onsetviewstate = async ({ state }) => {
    viewState = state;
    return {};
  };
  bridge.oninitialized = async () => {
    await bridge.sendToolInput({ arguments: input });
    await bridge.sendToolResult(result);
  };
  await bridge.connect(new PostMessageTransport(frame.contentWindow, frame.contentWindow));
  frame.srcdoc = html.replace("<head>", `<head><meta http-equiv="Content-Security-Policy" content="${POLICY}">`);
  window.bridge = bridge;
};
