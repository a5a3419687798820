-- Quarto adds RequireJS and jQuery from a CDN to every page with an HTML output. Ours are plain tables and pictures.
local function without_loaders(block)
  block.text = block.text
    :gsub('<script src="https://[^"]*/require%.min%.js".-</script>', "")
    :gsub('<script src="https://[^"]*/jquery%.min%.js".-</script>', "")
    :gsub("<script[^>]*>define%('jquery'.-</script>", "")
  return block
end

function Meta(meta)
  local includes = meta["header-includes"] or {}
  for index, include in ipairs(includes) do
    includes[index] = include:walk({ RawBlock = without_loaders })
  end
  return meta
end
