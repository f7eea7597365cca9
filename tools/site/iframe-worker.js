// A browser starts no worker for a page that is opened from a disk. There, the search runs in a hidden frame.
if (location.protocol === "file:") {
  window.Worker = class extends EventTarget {
    constructor(url) {
      super();
      const frame = document.createElement("iframe");
      frame.hidden = true;
      document.body.append(frame);
      const inside = frame.contentWindow;
      inside.postMessage = (data) => this.dispatchEvent(new MessageEvent("message", { data }));
      const script = inside.document.createElement("script");
      script.src = url;
      this.loaded = new Promise((resolve) => script.addEventListener("load", () => resolve({ inside })));
      inside.document.head.append(script);
    }

    postMessage(data) {
      this.loaded.then(({ inside }) => inside.dispatchEvent(new MessageEvent("message", { data })));
    }
  };
}
