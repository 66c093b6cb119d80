defaults: [/schema/Muon@_here_, _self_]
