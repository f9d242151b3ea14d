locale: ja_JP
currency: JPY
price_factor: 130
tax_rates: [10]
colon: "："
honorific: "　御中"
fonts: [Noto Sans CJK JP, Noto Serif CJK JP]
money_formats: ["¥{}", "￥{}", "{}円"]
date_formats: [y年M月d日, y/MM/dd, y年MM月dd日, "令和{reiwa}年M月d日"]
invoice_numbers: ["{year}-0###", "INV-00#####", "1#####", "S{year}####"]
order_numbers: ["PO-#####", "H{year}-###", "4#######"]
tax_ids: ["T#0100010#####", "T#1200010#####"]
accounts: ["普通 1######", "当座 0######"]
phones: ["03-5###-####", "06-6###-####"]
banks: [振込先：あおば中央銀行 本町支店, お振込先：東雲信用金庫 駅前支店]
registrations: [担当：佐藤, 担当：営業部 高橋]
names: [青葉台, みなと川, 北辰, 桐生野, ヤマセ, 若竹, 東雲, ハルカゼ]
vendors: ["株式会社{}事務機", "{}システム株式会社", "有限会社{}商会"]
customers: ["{}工業株式会社", "株式会社{}物流", "{}食品株式会社", "合同会社{}デザイン"]
streets: ["本町2-1#-5", "栄町3丁目2#番1号", "旭町1-4-1# 第二ビル5F"]
towns: [〒151-0071 東京都渋谷区, 〒541-0053 大阪府大阪市中央区, 〒460-0008 愛知県名古屋市中区]
address_lines: ["{town}", "{street}"]
units: {piece: 個, box: 箱, hour: 時間, length: m}
goods:
  paper: コピー用紙 A4
  toner: "トナーカートリッジ TK-5##"
  cable: LANケーブル Cat6
  monitor: "27型液晶モニター V###"
  chair: "オフィスチェア E##（メッシュ背もたれ、可動肘・ランバーサポート付き、搬入および組立を含む）"
  lamp: "LEDデスクライト L###"
  folders: パイプ式ファイル
  fitting: 設置作業費
  support: パソコン定期保守作業（セキュリティ更新、バックアップの確認および遠隔サポートを含む）
  training: 操作講習費
  book: 書籍「安全衛生の手引き」
labels:
  title: [請求書, 御請求書, 請　求　書]
  number: [請求書番号, 請求番号, No., 請求書No.]
  date: [請求日, 発行日, 請求年月日]
  due: [お支払期限, 支払期日, お振込期限]
  order: [注文番号, 発注番号, 貴社注文No.]
  customer_number: [お客様番号, 得意先コード]
  delivery: [納品日, 取引年月日]
  vendor: [請求元, 発行者]
  customer: [請求先, ご請求先]
  ship_to: [納品先, お届け先]
  tax_id: [登録番号, 適格請求書発行事業者登録番号]
  customer_tax_id: [貴社登録番号]
  phone: [TEL, 電話]
  account: [口座番号, 口座]
  position: [No., 項番]
  article: [品番, 商品コード]
  description: [品名, 品目, 摘要, 内容]
  quantity: [数量]
  unit: [単位]
  unit_price: [単価, 単価（税抜）]
  tax_rate: [税率]
  amount: [金額, 金額（税抜）]
  subtotal: [小計, 税抜合計, 小計（税抜）]
  tax: ["消費税（{rate}%）", "消費税額 {rate}%", "消費税等（{rate}%）"]
  tax_total: [消費税合計]
  total: [合計, 合計金額, 合計（税込）, 税込合計]
  prepaid: [前受金, ご入金済額]
  balance: [差引ご請求額, 今回お支払額]
  carried: [繰越, 頁繰越額]
  page: ["{page} / {pages} ページ"]
  subject: ["請求書 No.{number}（{date}発行）"]
  opening: [平素は格別のお引き立てを賜り、厚く御礼申し上げます。下記の通りご請求申し上げます。]
  order_sentence: ["本請求は注文番号{order}に基づくものです。", "備考：発注番号 {order}"]
  due_sentence: ["{due}までに下記口座へお振込みください。", "お支払いは{due}までにお願いいたします。"]
  terms_sentence: ["お支払条件：請求日より{days}日以内"]
  closing: [恐れ入りますが、振込手数料は貴社にてご負担ください。, 今後ともよろしくお願いいたします。]
